"""The middleware: totals in the checkpoint, and a halt as an outcome. It adds no graph step."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from types import new_class
from typing import Annotated, Any, Literal, NotRequired, get_args

from langchain.agents import factory
from langchain.agents.middleware.types import AgentMiddleware, AgentState, ModelRequest, ModelResponse, OmitFromInput
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.graph import StateGraph
from langgraph.types import Command

from spendbrake._adapters.hooks import wrap
from spendbrake._adapters.langchain import checkpoints, pauses
from spendbrake._adapters.langchain.carrier import Carrier, Update
from spendbrake._adapters.langchain.configs import TASK_ID, marker, source_of
from spendbrake._adapters.langchain.runs import end_with_graph
from spendbrake._adapters.langchain.tools import halts_are_handled, refusal_answer
from spendbrake._adapters.langchain.wrap_up import last_answer
from spendbrake._calls.caller import Caller, current, current_caller
from spendbrake._calls.halts import forget_too_dear, noting_refusals
from spendbrake._calls.meter import Meter
from spendbrake._calls.room import is_warned
from spendbrake._errors import BudgetExceeded, TooDear, ToolDenied, checked_choice, unretried
from spendbrake._event import Event
from spendbrake._io import ASYNC, BLOCKING, IO, complete
from spendbrake._rules.rules import SCOPE

ExitBehavior = Literal["end", "wrap_up", "error", "interrupt"]
HaltMessage = str | Callable[[Event], str]

_HOOKS = ("before_agent", "before_model", "after_model", "after_agent")
_LOOP_EDGES = frozenset({"model_to_tools", "model_to_model"})


class _Step:
    """One step of one agent, as its brake sees it."""

    def __init__(self, caller: Caller, meter: Meter) -> None:
        source = source_of(caller)
        assert source is not None
        self.source, self.caller, self.meter = source, caller, meter
        self.config = next(source.tasks())
        graph = source.graph
        assert graph is not None
        self.graph = graph
        self.carrier = Carrier(caller, meter)

    def write(self, update: Update) -> None:
        """Add to what the step writes to the state, whatever it returns."""
        self.config["configurable"]["__pregel_send"](list(update.items()))


class SpendMiddleware(AgentMiddleware[Any, Any]):
    def __init__(
        self,
        meter: Meter,
        exit_behavior: ExitBehavior,
        halt_message: HaltMessage | None,
        cheaper_model: BaseChatModel | str | None,
    ) -> None:
        super().__init__()
        if not (halt_message is None or isinstance(halt_message, str) or callable(halt_message)):
            raise TypeError(f"halt_message={halt_message!r} is not text. Pass a string, or a function of the Event.")
        if isinstance(cheaper_model, str):
            from langchain.chat_models import init_chat_model

            cheaper_model = init_chat_model(cheaper_model)
        if not isinstance(cheaper_model, BaseChatModel | None):
            raise TypeError(f"cheaper_model= got a {type(cheaper_model).__name__}. Pass a chat model, or its name.")
        self._meter = meter
        self._exit_behavior = checked_choice("exit_behavior", exit_behavior, get_args(ExitBehavior))
        self._halt_message = halt_message
        self._cheaper_model = cheaper_model
        self.state_schema = _state_schema(self._newer)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Any]) -> Any:
        return complete(self._model_call(BLOCKING, request, handler))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[Any]]) -> Any:
        return await self._model_call(ASYNC, request, handler)

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        return complete(self._tool_call(BLOCKING, request, handler))

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        return await self._tool_call(ASYNC, request, handler)

    async def _model_call(self, io: IO, request: ModelRequest[Any], proceed: Callable[[Any], Any]) -> Any:
        step = await self._enter(io, request.state)
        graph = step.graph
        if self._cheaper_model:
            name = str(getattr(request.model, "model_name", None) or getattr(request.model, "model", "unknown"))
            graph.uses_cheaper_model = graph.uses_cheaper_model or await io.run(is_warned, self._saving(step), name)
            request = request.override(model=self._cheaper_model) if graph.uses_cheaper_model else request
        may_switch = self._cheaper_model is not None and not graph.uses_cheaper_model
        caller = self._saving(step, is_model=True).child(has_cheaper_model=may_switch)
        try:
            # The budget that halted a tool may not cover this model, but the run is over all the same.
            owed, graph.owed_halt = graph.owed_halt, None
            if owed:
                raise owed
            with noting_refusals() as noted:
                response = await io.call_with(current, caller, partial(proceed, request))
            if noted and _was_swallowed(noted[-1], response):
                raise noted[-1]
        except TooDear:
            forget_too_dear()
            graph.uses_cheaper_model = True
            return await self._model_call(io, request, proceed)
        except BudgetExceeded as halt:
            response = None
            if self._exit_behavior == "wrap_up" and halt.reason == "limit" and graph.may_wrap_up:
                response = await last_answer(io, step.caller.child(is_last_call=True), request, proceed, halt.event)
            await self._end(io, step, halt, has_answer=response is not None)
            return response or ModelResponse([self._notice(halt)])
        if not getattr(_messages_in(response)[-1], "tool_calls", None):  # It has answered.
            graph.savings.clear()
        step.write(await step.carrier.update(io))
        return response

    async def _model_node(self, io: IO, node: Callable[..., Any], state: Any, **kwargs: Any) -> Any:
        """Middleware that comes before ours, such as a deep agent's summarizer, can make model calls too."""
        try:
            return await io.result(node(state, **kwargs))
        except BudgetExceeded as halt:
            await self._end(io, await self._enter(io, state), halt, has_answer=False)
            return {"messages": [self._notice(halt)]}

    async def _end(self, io: IO, step: _Step, halt: BudgetExceeded, *, has_answer: bool) -> None:
        step.graph.savings.clear()
        update = await step.carrier.update(io, halt.event)
        if not has_answer:
            self._stop_unless_ending(step, halt, update)
        step.graph.ended_by = halt.event
        step.write(update)
        # With structured output by tool, the loop would go on after a plain reply. A step may jump only once.
        if step.source.invocation.first_time(("jump", step.config["configurable"][TASK_ID])):
            step.write({"jump_to": "end"})

    async def _tool_call(self, io: IO, request: Any, proceed: Callable[[Any], Any]) -> Any:
        step = await self._enter(io, request.state)
        is_last_step = request.tool is not None and request.tool.return_direct
        token = halts_are_handled.set(True)
        try:
            answer = await io.call_with(current, self._saving(step), partial(proceed, request))
        except BudgetExceeded as refusal:
            answer = refusal_answer(request.tool_call["id"] or "", request.tool_call["name"], refusal)
            if not isinstance(refusal, ToolDenied):
                # Otherwise the call is answered here, and the agent stops at its next step.
                await self._owe(io, step, refusal, at_once=is_last_step)
                return answer
        finally:
            halts_are_handled.reset(token)
        # A sub-agent's spend must not wait for the next model call, which may never come.
        if step.carrier.has_spent or is_last_step:
            step.write(await step.carrier.update(io))
        return answer

    async def _hook(self, name: str, exits_loop: bool, io: IO, hook: Any, state: Any, **kwargs: Any) -> Any:
        """Another middleware's own step, such as a summarizer's, whose model call may be the one that halts."""
        step = await self._enter(io, state)
        graph, is_after = step.graph, ".after_" in name
        # The agents that one plain runnable invokes share `graph`, so their messages must say which was halted.
        ended_by = graph.ended_by if is_after and graph.ended_by and _ends_with_a_halt(state) else None
        try:
            outcome = await io.call_with(current, self._saving(step), partial(hook, state, **kwargs))
            if ended_by and _update_in(outcome).get("jump_to") == "model":  # It would be sent back for ever.
                raise unretried(BudgetExceeded, ended_by)
        except BudgetExceeded as halt:
            await self._owe(io, step, halt, at_once=is_after)
            # Any other step that was skipped may have been a guard on what the model is shown.
            graph.may_wrap_up &= "Summarization" in name
            if not is_after:
                return None
            ended_by = graph.ended_by = halt.event
            last, notice = state["messages"][-1], self._notice(halt)
            answers = [refusal_answer(call["id"], call["name"], halt) for call in getattr(last, "tool_calls", ())]
            outcome = None if last.content == notice.content else {"messages": [*answers, notice]}
        # A jump lasts one step, and is an error in a step that did not declare it. Only the loop's exit needs it.
        if ended_by and exits_loop and "jump_to" not in _update_in(outcome):
            step.write({"jump_to": "end"})
        return outcome

    async def _enter(self, io: IO, state: Any) -> _Step:
        """Find this brake's part in the run, and lift the thread's account to what its checkpoint shows."""
        caller = current_caller() if var_child_runnable_config.get() else None
        # Any brake on the same store will do: a server that loads one file for each of its graphs installs anew.
        meter = (
            next((each for each in caller.all_meters() if each.store == self._meter.store), None) if caller else None
        )
        if caller is None or meter is None:
            raise RuntimeError(
                "This middleware's brake is not attached to the run, so it could stop nothing. Make the brake with "
                'spendbrake.install(...), or pass {"callbacks": [brake.handler]} in the config. '
                "After installing again on another ledger, build the agent again too."
            )
        step = _Step(caller, meter)
        has_moved = await step.carrier.take_in(io, state.get("spend"))
        if self._exit_behavior == "interrupt":
            # A paused step writes no state, so its totals travel in the interrupt.
            for totals in await pauses.take_up(
                io, step.source.invocation, step.graph, step.config, has_moved=has_moved
            ):
                await step.carrier.take_in(io, totals)
        return step

    def _saving(self, step: _Step, *, is_model: bool = False) -> Caller:
        """The caller of the step's work, which may not spend what the last answer needs."""
        if self._exit_behavior != "wrap_up":
            return step.caller
        savings = step.graph.savings
        if is_model:
            end_with_graph(savings, step.config)
        return step.caller.child(savings=(*step.caller.savings, savings), saves_for=savings if is_model else None)

    async def _owe(self, io: IO, step: _Step, halt: BudgetExceeded, *, at_once: bool) -> None:
        update = await step.carrier.update(io, halt.event)
        if at_once or self._exit_behavior == "interrupt":
            self._stop_unless_ending(step, halt, update)
        step.graph.owed_halt = halt
        step.write(update)

    def _stop_unless_ending(self, step: _Step, halt: BudgetExceeded, update: Update) -> None:
        if self._exit_behavior == "interrupt":
            value = {**marker(halt.event), "message": self._text(halt), **update}
            raise pauses.pause(step.source.invocation, value) from None
        # A nested agent's notice would be taken for its answer.
        if self._exit_behavior == "error" or step.source.in_nested_graph:
            raise halt

    def _notice(self, halt: BudgetExceeded) -> AIMessage:
        return AIMessage(self._text(halt), response_metadata=marker(halt.event))

    def _text(self, halt: BudgetExceeded) -> str:
        if callable(self._halt_message):
            return self._halt_message(halt.event)
        return str(halt) if self._halt_message is None else self._halt_message

    def _newer(self, old: Any, new: Any) -> Any:
        """A method, so that a graph with this reducer can be traced back to its middleware."""
        return checkpoints.newer(old, new)

    def guard_hooks(self, graph: Any) -> None:
        for name, node in graph.nodes.items():
            if (name == "model" or name.endswith(_HOOKS)) and not hasattr(runnable := node.runnable, "is_guarded"):
                runnable.is_guarded = True
                exits_loop = not _LOOP_EDGES.isdisjoint(graph.branches.get(name, ()))
                guard = self._model_node if name == "model" else partial(self._hook, name, exits_loop)
                if sync_step := runnable.func:
                    runnable.func = partial(_blocking, partial(guard, BLOCKING, sync_step))
                if async_step := runnable.afunc:
                    runnable.afunc = partial(guard, ASYNC, async_step)


def _messages_in(response: Any) -> list[Any]:
    return getattr(response, "result", [response])


def _was_swallowed(refusal: Exception, response: Any) -> bool:
    """Whether middleware inside ours has hidden a halt behind a reply that no model wrote. A scope's is its own."""
    is_ours = isinstance(refusal, TooDear) or (isinstance(refusal, BudgetExceeded) and refusal.budget != SCOPE)
    replies = (message for message in _messages_in(response) if isinstance(message, AIMessage))
    return is_ours and not any(reply.usage_metadata or "model_name" in reply.response_metadata for reply in replies)


def _blocking(step: Callable[..., Any], state: Any, **kwargs: Any) -> Any:
    return complete(step(state, **kwargs))


def _ends_with_a_halt(state: Any) -> bool:
    last = next((message for message in reversed(state["messages"]) if isinstance(message, AIMessage)), None)
    return last is not None and "spendbrake" in last.response_metadata


def _update_in(outcome: Any) -> Update:
    update = outcome.update if isinstance(outcome, Command) else outcome
    return update if isinstance(update, dict) else {}


def _state_schema(reducer: Callable[[Any, Any], Any]) -> type:
    members = {"__annotations__": {"spend": NotRequired[Annotated[dict[str, Any], OmitFromInput, reducer]]}}
    return new_class("SpendState", (AgentState,), exec_body=lambda body: body.update(members, __module__=__name__))


def _compiling(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    """No middleware can wrap another's steps, so they are guarded as the agent's graph is finished."""

    def compile_guarded(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(getattr(graph.channels.get("spend"), "operator", None), "__self__", None)
        if isinstance(owner, SpendMiddleware):
            owner.guard_hooks(graph)
        return compile_graph(graph, *args, **kwargs)

    return compile_guarded


def _sparing_ours(traceable: Callable[..., Any]) -> Callable[..., Any]:
    """LangSmith's span around a hook takes two trips to a thread, even with tracing off. Ours would say nothing."""

    def spare(*args: Any, **kwargs: Any) -> Any:
        trace = traceable(*args, **kwargs)
        if args:
            return trace
        return lambda hook: hook if isinstance(getattr(hook, "__self__", None), SpendMiddleware) else trace(hook)

    return spare


wrap(StateGraph, "compile", _compiling)
if hasattr(factory, "traceable"):  # LangChain 1.0 has no such spans.
    wrap(factory, "traceable", _sparing_ours)
