import asyncio
from types import SimpleNamespace

from cacheproxy._daemon.peers.channel import Channel
from cacheproxy._daemon.peers.messages import FROM_OWNER, Piece


async def test_long_answers_take_turns():
    channel, sent = Channel(), []

    async def send_bytes(batch):
        sent.extend(piece.id for piece in FROM_OWNER.parse(bytes(batch)))
        await asyncio.sleep(0)

    async def answer(request):
        for _ in range(4):
            await channel.room()
            channel.post(Piece(request, bytes(2**18), False))

    sending = asyncio.create_task(channel.keep_sending(SimpleNamespace(send_bytes=send_bytes)))
    await asyncio.gather(*map(answer, range(3)))
    await channel.room()
    sending.cancel()
    assert sorted(sent) == sorted(4 * [0, 1, 2])
    assert set(sent[:4]) == {0, 1, 2}
