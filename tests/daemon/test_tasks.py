import asyncio

from cacheproxy._daemon import tasks


async def test_a_service_that_fails_is_logged_and_started_again(monkeypatch, caplog):
    monkeypatch.setattr(tasks, "_RESTART_S", 0)
    owner, outcomes, is_back = tasks.Tasks(), [KeyError("a fault")], asyncio.Event()

    async def service():
        if outcomes:
            raise outcomes.pop()
        is_back.set()
        await asyncio.Event().wait()

    owner.keep_running(service)
    await is_back.wait()
    await owner.close()
    assert "a fault" in caplog.text
    assert asyncio.all_tasks() == {asyncio.current_task()}
