# The test puts the lines that make `model` before this.
# ruff: noqa: F821
import asyncio
from pathlib import Path

from agents import Agent, Runner, function_tool


@function_tool
def read(path: str) -> str:
    return Path(path).read_text()


async def talk():
    agent = Agent(name="reader", instructions="Be brief.", tools=[read], model=model)
    result = await Runner.run(agent, "What does the note say?", auto_previous_response_id=True)
    result = Runner.run_streamed(agent, "Sure?", previous_response_id=result.last_response_id)
    async for _ in result.stream_events():
        pass
    result = await Runner.run(agent, "Thanks.", previous_response_id=result.last_response_id)
    print(result.final_output)


asyncio.run(talk())
