"""An example agent that is written with LangGraph. Train it with:

megatron-rl train configs/agent.yaml rollout.agent=examples/agent/with_langgraph.py:solve
"""

from arithmetic import calculate
from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def solve(base_url: str, model: str, prompt: str) -> float | None:
    """Let the model answer one question, in a graph that alternates it with a calculator tool.

    Args:
        base_url: The OpenAI-compatible endpoint that the trainer serves for this episode.
        model: The model name to put in requests.
        prompt: The question, from the column `prompt` of a row of the data.

    Returns:
        A reward of 0 if the model is still calling tools at the step limit. Otherwise None,
        which leaves the grading to the config's reward functions.
    """
    policy = ChatOpenAI(base_url=base_url, model=model, api_key="unused").bind_tools([calculate])
    graph = StateGraph(MessagesState)
    graph.add_node("policy", lambda state: {"messages": policy.invoke(state["messages"])})
    graph.add_node("tools", ToolNode([calculate]))
    graph.add_edge(START, "policy")
    graph.add_conditional_edges("policy", tools_condition)
    graph.add_edge("tools", "policy")
    try:
        graph.compile().invoke({"messages": prompt}, {"recursion_limit": 6})
    except GraphRecursionError:
        return 0.0  # the model's own mistakes are scored, so that it learns from them
