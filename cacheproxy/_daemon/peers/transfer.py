"""A stretch of one version from its owner. What the owner leaves undone comes from the origin."""

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.client import OriginClient
from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._daemon.peers.link import Answer, Link
from cacheproxy._daemon.peers.messages import Piece


class PeerTransfer(Transfer):
    # Of the owner's check of the version: its age as the request was sent, and its time here.
    age_s = checked_at = 0.0

    def __init__(
        self, link: Link, client: OriginClient, url: AllowedUrl, start: int, end: int | None
    ) -> None:
        self.client, self.url = client, url
        self._link = link
        self._next_start, self._stop = start, end
        self._answer: Answer | None = None
        self._has_asked_for_more = False
        self._at_hand = b""
        self._from_origin: Transfer | None = None

    async def open(self, known: ObjectInfo | None, max_age_s: float = 0.0) -> bool:
        """Ask for the ``known`` version, or else the current. If True, the caller closes it."""
        try:
            piece = await self._ask_owner(known, max_age_s)
        except BaseException:
            self.close()
            raise
        if piece is None or (info := known or piece.info) is None or piece.age_s > max_age_s:
            self.close()
            return False
        self.info, self.age_s = info, piece.age_s
        self._stop = info.size if self._stop is None else min(self._stop, info.size)
        self._accept(piece)
        return True

    async def read(self, most: int) -> bytes:
        if not self._at_hand and self._from_origin is None:
            await self._refill()
        if self._from_origin is not None:
            return await self._from_origin.read(most)
        piece, self._at_hand = self._at_hand[:most], self._at_hand[most:]
        return piece

    def close(self) -> None:
        if self._answer is not None:
            self._link.cancel(self._answer)
            self._answer = None
        if self._from_origin is not None:
            self._from_origin.close()

    async def _ask_owner(self, known: ObjectInfo | None, max_age_s: float) -> Piece | None:
        if not self._link.takes_requests:
            return None
        version = None if known is None else (known.version, known.size)
        answer = self._link.ask(str(self.url), self._next_start, self._stop, version, max_age_s)
        # The owner may have to ask the origin, which is as slow for it as for us.
        answer.patience_s = max(answer.patience_s, self.client.hedging["get"].delay_s)
        self._answer, self._has_asked_for_more = answer, False
        return await self._link.next_piece(answer)

    async def _refill(self) -> None:
        if self._answer is None:
            # An answer ends with its block.
            piece = await self._ask_owner(self.info, 0.0)
        else:
            if not self._has_asked_for_more:
                self._has_asked_for_more = True
                self._link.go_on(self._answer)
            piece = await self._link.next_piece(self._answer)
        if piece is not None:
            self._accept(piece)
        if not self._at_hand:
            self.close()
            self._from_origin = await Transfer.begin(
                self.client, self.url, self._next_start, self._stop, self.info
            )

    def _accept(self, piece: Piece) -> None:
        assert self._stop is not None
        if self._next_start + len(piece.body) <= self._stop:
            self._at_hand = piece.body
            self._next_start += len(piece.body)
        if piece.is_last or not self._at_hand:
            self.close()
