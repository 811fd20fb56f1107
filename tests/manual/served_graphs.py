"""The graphs that `langgraph dev` serves in the tests, written as a user would."""

import asyncio
import os
import sys
import time

from blockbuster import BlockBuster
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import spendbrake
from spendbrake import Budget

brake = spendbrake.install(Budget(usd=0.05))
model = ChatOpenAI(model="gpt-4o", base_url=os.environ["PROVIDER_URL"], api_key="none", stream_usage=True)

# The server no longer looks for calls that block its event loop, so this does. Reading a file does not count.
for name, function in BlockBuster(scanned_modules=[spendbrake, sys.modules[__name__]]).functions.items():
    if not name.startswith(("io.", "os.path.", "os.stat", "os.listdir", "threading.Lock")):
        function.activate()


def work() -> str:
    """Do a little work."""
    return "done"


end = create_agent(model, [work], middleware=[brake.middleware()])
error = create_agent(model, [work], middleware=[brake.middleware(exit_behavior="error")])
interrupt = create_agent(model, [work], middleware=[brake.middleware(exit_behavior="interrupt")])


async def ask() -> str:
    """Use the brake from the server's event loop."""
    async with brake.reserve(usd=0):
        await asyncio.gather(brake.acheck(), brake.astatus(), brake.aspend())
    return "done"


async def factory(config):
    """The server calls this on its event loop, for each run."""
    return create_agent(model, [ask], middleware=[brake.middleware()])


async def think(state):
    return {"messages": [await model.bind_tools([work]).ainvoke(state["messages"])]}


plain = (
    StateGraph(MessagesState)
    .add_node(think)
    .add_node("tools", ToolNode([work]))
    .add_edge(START, "think")
    .add_conditional_edges("think", tools_condition)
    .add_edge("tools", "think")
    .compile()
)


async def doze(state):
    time.sleep(0.01)


blocking = StateGraph(MessagesState).add_node(doze).add_edge(START, "doze").compile()
