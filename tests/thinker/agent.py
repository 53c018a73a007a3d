"""A task for the OpenAI Agents SDK that needs a tool's result: python agent.py URL MODEL"""

import sys

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelSettings,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

# A model this small fails some wordings on some days, since its prompt holds the date.
QUESTIONS = ("How warm is it in Oslo?", "What is the temperature in Oslo?", "Is Oslo cold today?")


@function_tool
def get_temperature(city: str) -> str:
    """Gives the temperature in a city now."""
    return f"It is 17 degrees in {city}."


set_tracing_disabled(True)
client = AsyncOpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused", timeout=900)
agent = Agent(
    name="forecaster",
    instructions="You are a helpful assistant.",
    tools=[get_temperature],
    model=OpenAIResponsesModel(sys.argv[2], client),
    model_settings=ModelSettings(temperature=0, max_tokens=150),
)
for question in QUESTIONS:
    try:
        answer = Runner.run_sync(agent, question, max_turns=3).final_output
    except MaxTurnsExceeded:
        answer = "It kept calling."
    print(question, answer)
    if "17" in answer:
        break
