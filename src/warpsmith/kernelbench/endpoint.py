"""A language model behind an OpenAI-compatible endpoint, and the tokens that it may use."""

import json
import threading
import urllib.parse
from dataclasses import dataclass, field
from typing import Any

from warpsmith.base.errors import InputError, WarpsmithError

Messages = list[dict[str, str]]

LEAST_REPLY = 256  # tokens: a shorter reply holds no solution, so it is not asked for
_BYTES_A_TOKEN = 3  # code has 3 to 4 under common tokenizers
_LEAST_SECRET = 8  # characters: local servers take words such as "none", which code holds too
_RESERVED = ("model", "messages", "stream", "n", "max_tokens", "max_completion_tokens")


class Refused(WarpsmithError):
    """The endpoint rejects this request, as for its length. It may accept others."""


class OutOfTokens(WarpsmithError):
    """The budget has no room for this request."""


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    reply_tokens: int
    estimated: bool = False  # the endpoint did not count them
    cut_off: bool = False  # at the limit on its tokens

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.reply_tokens


def estimate(*texts: str) -> int:
    return sum(len(text.encode(errors="replace")) // _BYTES_A_TOKEN + 1 for text in texts)


class Budget:
    """Tokens of prompts and replies together. Requests in flight hold their share."""

    def __init__(self, limit: int | None, spent: int = 0) -> None:
        self.limit, self.spent, self._held = limit, spent, 0
        self._changed = threading.Condition()

    def hold(self, prompt: int, reply: int) -> int:
        """Set a request's tokens aside, and return how many its reply may have."""
        with self._changed:
            if (limit := self.limit) is not None:
                # Others rarely use all that they hold: wait for them before settling for less.
                self._changed.wait_for(
                    lambda: not self._held or self.spent + self._held + prompt + reply <= limit
                )
                room = limit - self.spent - self._held - prompt
                if room < min(reply, LEAST_REPLY):
                    raise OutOfTokens(f"the budget of {limit:,} tokens has no room for a request")
                reply = min(reply, room)
            self._held += prompt + reply
            return reply

    def settle(self, held: int, used: int) -> None:
        with self._changed:
            self._held -= held
            self.spent += used
            self._changed.notify_all()


@dataclass
class Endpoint:
    url: str
    model: str
    key: str | None = field(default=None, repr=False)
    max_tokens: int = 8192
    retries: int = 6
    seconds: float = 600
    options: dict[str, Any] = field(default_factory=dict)  # more fields of each request

    def __post_init__(self) -> None:
        _check_url(self.url)
        if taken := [name for name in self.options if name in _RESERVED]:
            raise InputError(f"the request's {taken[0]!r} is set by warpsmith, not by --option")
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise InputError("the key holds a line break or a character that is not ASCII")
        try:
            import openai
        except ImportError:
            raise InputError("openai is missing: pip install 'warpsmith[generate]'") from None
        # The SDK waits as Retry-After says, or else for longer each time. It insists on a key.
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self.key or "none",
            max_retries=self.retries,
            timeout=self.seconds,
        )
        self._limit_name = "max_tokens"

    def ask(self, messages: Messages, budget: Budget) -> Reply:
        prompt = estimate(*(message["content"] for message in messages))
        allowed, used = budget.hold(prompt, self.max_tokens), 0
        try:
            reply = self._read(self._post(messages, allowed), prompt)
            used = reply.tokens
            return reply
        finally:
            budget.settle(prompt + allowed, used)

    def hide(self, text: str) -> str:
        """The text without the key, which some servers repeat in their errors."""
        secret = self.key if self.key and len(self.key) >= _LEAST_SECRET else None
        return text.replace(secret, "[key]") if secret else text

    def _post(self, messages: Messages, allowed: int) -> str:
        import openai

        name = self._limit_name
        create: Any = self._client.chat.completions.with_raw_response.create
        try:
            body = {**self.options, name: allowed}
            return create(model=self.model, messages=messages, extra_body=body).text
        except openai.APIStatusError as error:
            status, said = error.status_code, self._quoted(error.response.text)
        except openai.APIError as error:
            raise WarpsmithError(
                f"no answer from {self.url} in {self.retries + 1} tries: "
                f"{self._quoted(str(error.__cause__ or error))}"
            ) from None
        # Servers differ in their name for the limit, and those that refuse the old one say so.
        if status == 400 and name == "max_tokens" and "max_completion_tokens" in said:
            self._limit_name = "max_completion_tokens"
            return self._post(messages, allowed)
        message = f"{self.url} answered {status}: {said}"
        if status in (400, 413, 422):
            raise Refused(message)
        if status in (401, 403):
            raise InputError(f"{message} ({'check the key' if self.key else 'no key is set'})")
        if status in (404, 405):
            raise InputError(f"{message} (check --model, and whether the address needs /v1)")
        raise WarpsmithError(message)

    def _read(self, body: str, prompt: int) -> Reply:
        try:
            data = json.loads(body)
            choice = data["choices"][0]
            content = choice["message"].get("content") or ""
            if isinstance(content, list):
                content = "".join(part["text"] for part in content if part.get("type") == "text")
            text = self.hide(content.encode(errors="replace").decode())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise WarpsmithError(
                f"{self.url} did not answer with a chat completion: {self._quoted(body)}"
            ) from None
        cut_off = choice.get("finish_reason") == "length"
        match data.get("usage"):
            case {"prompt_tokens": int(asked), "completion_tokens": int(answered)} if (
                asked > 0 and answered >= 0
            ):
                return Reply(text, asked, answered, False, cut_off)
        return Reply(text, prompt, estimate(text), True, cut_off)

    def _quoted(self, text: str) -> str:
        return " ".join(self.hide(text).split())[:500]


def _check_url(url: str) -> None:
    try:
        parts = urllib.parse.urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        whole = False
    # The address is saved and shown, so it may hold nothing secret.
    if not whole or not url.isprintable():
        raise InputError("the endpoint has to be an address such as http://localhost:8000/v1")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise InputError(
            "the endpoint's address cannot hold a password or a query: "
            "put the key in the variable that --key-variable names"
        )
