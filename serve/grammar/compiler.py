"""Compiles a client's grammar, which may be made to take for ever or to exhaust the stack."""

import re
import threading
from concurrent.futures import Future

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from serve.grammar.lark import GrammarError
from serve.request import Unavailable

COMPILE_TIMEOUT_S = 5.0
MAX_COMPILING = 8
# llguidance recurses for each property and each `$ref`. This holds the largest grammar allowed.
STACK_BYTES = 2**29
MAX_ERROR_CHARS = 300
LIMITS = LLParserLimits(verbose_errors=False)
# An error's place in the generated grammar means nothing to the client.
NOISE = re.compile(r"\A(at )?\d+\(\d+\): |^ *\d+ \|.*|^ *\^+$|<non-verbose/>", re.M)

_threads = threading.BoundedSemaphore(MAX_COMPILING)
_stack_size = threading.Lock()  # it is a setting of the whole process


def compile_grammar(tokens: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher at the start of a grammar. Blocks for a millisecond or more, without the GIL.

    Copies of a matcher share its lexer, with its lock and its failures. So matchers are not cached,
    and only the choices of one request are copies of each other.
    """
    if not _threads.acquire(timeout=COMPILE_TIMEOUT_S):
        raise Unavailable("too many grammars are being compiled")
    result: Future[LLMatcher] = Future()
    with _stack_size:
        usual = threading.stack_size(STACK_BYTES)
        try:
            threading.Thread(target=_compile, args=(tokens, grammar, result), daemon=True).start()
        finally:
            threading.stack_size(usual)
    try:
        matcher = result.result(COMPILE_TIMEOUT_S)
    except TimeoutError:
        raise GrammarError(f"takes over {COMPILE_TIMEOUT_S:g} s to compile") from None
    if matcher.is_error():
        raise GrammarError(explain_failure(matcher))
    return matcher


def explain_failure(matcher: LLMatcher) -> str:
    message = " ".join(NOISE.sub("", matcher.get_error()).split())[:MAX_ERROR_CHARS]
    return "no text can complete it" if message.startswith("NoExtension") else message


def _compile(tokens: LLTokenizer, grammar: str, result: Future[LLMatcher]) -> None:
    try:
        matcher = LLMatcher(tokens, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # some grammars are found too complex only now
        result.set_result(matcher)
    except BaseException as error:  # a panic in Rust is no `Exception`
        result.set_exception(GrammarError(str(error)[:MAX_ERROR_CHARS]))
    finally:
        _threads.release()
