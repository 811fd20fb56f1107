"""Runs as each Python under `spendbrake run` starts, and attaches the caps before it can spend.

Most processes never can, so this imports nothing that Python has not loaded already. It stands outside the package
because it also runs where spendbrake is not installed, on any Python 3.8 or later.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CAPS_VARIABLE = "SPENDBRAKE_RUN_CAPS"
STARTUP_VARIABLE = "SPENDBRAKE_RUN_STARTUP"

# A process that imports one of these is capped, or else ended.
SPENDERS = (
    "langchain_core",
    "spendbrake._brake",
    *("anthropic", "cohere", "google.genai", "groq", "litellm", "mistralai", "openai", "openrouter"),
)
# Attaching can import these packages, so it waits until none of them is half imported.
NEEDED = {"langchain", "langgraph", "langgraph_sdk", "langsmith", "spendbrake", *SPENDERS}
# Any other process attaches when it calls one of these, which it must do before it can make a request.
TRIPWIRES = {
    "aiohttp.client": ["ClientSession.__init__"],
    "asyncio.base_events": ["BaseEventLoop.create_connection"],
    "botocore.endpoint": ["Endpoint.__init__"],
    "http.client": ["HTTPConnection.__init__"],
    "httpx._client": ["Client.__init__", "AsyncClient.__init__"],
    "httpx2._client": ["Client.__init__", "AsyncClient.__init__"],
    "socket": ["create_connection"],
    "urllib3.connectionpool": ["HTTPConnectionPool.__init__"],
}

# Read now, before the program can clear its environment.
inherited = {name: os.environ[name] for name in (CAPS_VARIABLE, STARTUP_VARIABLE) if name in os.environ}
CAPS = inherited.get(CAPS_VARIABLE, "")


importing: set[int] = set()  # the threads that are in the middle of a needed module, or of attaching
tripped: set[int] = set()  # those of them that have called a tripwire meanwhile
prepared: dict[str, Any] = {}
failure: Exception | None = None
is_watching = False


def watch_imports() -> None:
    """Attach as the outermost import of a spender returns.

    A finder or a loader would be the public way, but those run under the module's lock, and attaching there
    deadlocks with any other thread that is importing LangChain.
    """
    machinery: Any = sys.modules["_frozen_importlib"]
    find_and_load = machinery._find_and_load

    def watched(name: str, *args: Any, **options: Any) -> Any:
        thread = get_ident()
        if thread in importing or not (name in NEEDED or name.partition(".")[0] in NEEDED):
            module = find_and_load(name, *args, **options)
            prepare(name, module)
            return module
        importing.add(thread)
        try:
            return find_and_load(name, *args, **options)
        finally:
            importing.discard(thread)
            spender = next((each for each in SPENDERS if each in sys.modules), None)
            if spender or thread in tripped:
                tripped.discard(thread)
                attach(spender)

    # Warnings and tracebacks pass over the frames of the import machinery, which they know by this name.
    watched.__code__ = watched.__code__.replace(co_filename=find_and_load.__code__.co_filename)
    machinery._find_and_load = watched


def prepare(name: str, module: Any) -> None:
    if (name != "subprocess" and name not in TRIPWIRES) or prepared.get(name) is module:
        return
    if getattr(module.__spec__, "_initializing", False):
        return  # The import is circular, and the outer one is still to return.
    prepared[name] = module
    if name == "subprocess":
        keep_children_capped(module.Popen, "__init__", env_position=11)
    for path in TRIPWIRES.get(name, ()):
        class_name, _, function_name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if hasattr(owner, function_name):
            put_wrapper(owner, function_name, tripwire(getattr(owner, function_name)))


def tripwire(function: Any) -> Any:
    def attach_first(*args: Any, **options: Any) -> Any:
        if get_ident() in importing:
            tripped.add(get_ident())
        else:
            attach(None)
        return function(*args, **options)

    return attach_first


def attach(spender: str | None) -> None:
    global failure
    if failure is None:
        importing.add(get_ident())
        try:
            __import__("spendbrake._run.attach")
            return
        except Exception as error:
            failure = error
            if type(error).__name__ == "HookError":
                spender = spender or "an HTTP client"
            if not spender:
                note_uncapped(error)
        finally:
            importing.discard(get_ident())
    if spender:
        end(f"{sys.executable} imported {spender.partition('._')[0]} but cannot be capped: {explain(failure)}")


def explain(error: Exception) -> str:
    if isinstance(error, ImportError) and (error.name or "").startswith("spendbrake"):
        return f"{error}. To install it there, run this in a clone of spendbrake: {sys.executable} -m pip install ."
    return str(error)


def note_uncapped(error: Exception) -> None:
    """Most such processes are tools like pip, so they go on, and `run` names them at the end."""
    for folder in CAPS.split(os.pathsep):
        try:
            with open(os.path.join(folder, "uncapped"), "a", encoding="utf-8", errors="replace") as file:  # noqa: PTH118, PTH123
                file.write(f"{sys.executable} used the network but could not be capped: {explain(error)}\0")
        except OSError:
            pass  # The command has ended.


def end(message: str) -> None:
    try:
        print(f"spendbrake run: {message}", file=sys.stderr)
        sys.stderr.flush()
        sys.stdout.flush()
    finally:
        os._exit(2)  # An exception could be caught, and the program would go on uncapped.


def keep_children_capped(owner: Any, name: str, env_position: int) -> None:
    """Put our variables back where a program gives its child an environment of its own, as MCP clients do."""
    start = getattr(owner, name)

    def start_capped(*args: Any, **options: Any) -> Any:
        if len(args) > env_position:
            args = (*args[:env_position], capped(args[env_position]), *args[env_position + 1 :])
        else:
            options["env"] = capped(options.get("env"))
        return start(*args, **options)

    put_wrapper(owner, name, start_capped)


def keep_variables() -> None:
    """`os.environ` may lose ours, but not the real environment, which `multiprocessing` and `os.system` hand on."""
    kept, unset = capped({}), os.unsetenv
    clear: Any = getattr(os, "_clearenv", None)  # From Python 3.15, `os.environ.clear()` calls this instead.

    def unset_others(name: Any) -> None:
        if value := kept.get(os.fsdecode(name)):
            os.putenv(name, value)
        else:
            unset(name)

    def clear_others() -> None:
        clear()
        for name, value in kept.items():
            os.putenv(name, value)

    put_wrapper(os, "unsetenv", unset_others)
    if clear:
        put_wrapper(os, "_clearenv", clear_others)


def put_wrapper(owner: Any, name: str, wrapper: Any) -> None:
    """As with `functools.wraps`, which Python has not loaded yet."""
    wrapper.__wrapped__ = original = getattr(owner, name)
    for attribute in ("__name__", "__qualname__", "__doc__"):
        setattr(wrapper, attribute, getattr(original, attribute))
    wrapper.__module__ = getattr(owner, "__module__", owner.__name__)  # where pickle will look for it
    setattr(owner, name, wrapper)


def capped(given: Any) -> Any:
    source = os.environ if given is None else given
    wanted = {os.fsdecode(name): os.fsdecode(value) for name, value in source.items()}
    environment = {**inherited, **wanted}
    startup, path = environment[STARTUP_VARIABLE], environment.get("PYTHONPATH")
    if not path or path.partition(os.pathsep)[0] != startup:
        environment["PYTHONPATH"] = startup + os.pathsep + path if path else startup
    return given if environment == wanted else environment


def watch() -> None:
    """Python may come here twice, by the installed package and by PYTHONPATH. Outside `run` it does nothing."""
    global is_watching
    if is_watching or len(inherited) < 2:
        return
    is_watching = True
    watch_imports()
    if hasattr(os, "unsetenv"):  # Python 3.8 on Windows has none.
        keep_variables()
    for starter in {"execve", "posix_spawn", "posix_spawnp"}.intersection(dir(os)):
        keep_children_capped(os, starter, env_position=2)
    for loaded in list(sys.modules.items()):
        prepare(*loaded)
