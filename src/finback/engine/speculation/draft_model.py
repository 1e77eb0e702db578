"""Drafting with a smaller model of the same tokenizer."""

from collections.abc import Mapping, Sequence

from finback.engine.batching import Span, assemble
from finback.engine.pages import PagePool
from finback.engine.request import Request
from finback.engine.speculation.base import ChainDrafter, DraftToken, draft_sampler_input
from finback.runners.base import Runner, Sampling


class ModelDrafter(ChainDrafter):
    """It has pages of its own, and a shadow of each request to hold them. A shadow catches up only
    when drafts are wanted, so a batch too large to gain by them pays nothing."""

    def __init__(self, runner: Runner, pages: PagePool, vocabulary: int, context: int) -> None:
        """`vocabulary` is the number of tokens that both models have."""
        super().__init__(prior=0.75)
        self._runner, self._pages = runner, pages
        self._vocabulary, self._context = vocabulary, context
        self._shadows: dict[Request, Request] = {}

    def propose(self, request: Request, floors: Sequence[float]) -> list[DraftToken]:
        return self.chain(min(len(floors), self._context - len(request.tokens)))

    def fill(self, wanted: Mapping[Request, Sequence[DraftToken]]) -> None:
        copies: list[tuple[int, int]] = []
        spans, budget = dict[Request, Span](), self._runner.max_rows
        for request, proposed in wanted.items():
            if budget and (shadow := self._shadow(request, len(proposed), copies)):
                start = shadow.computed
                spans[request] = Span(shadow.tokens[start : start + budget], start, shadow.pages)
                budget -= len(spans[request].tokens)
        for depth in range(max(map(len, wanted.values()))):
            tokens = self._pass(spans, copies, depth)
            for request, span in spans.items() if depth == 0 else ():
                self._pages.advance(self._shadows[request], len(span.tokens))
            for request, token in tokens.items():
                wanted[request][depth].token = token
            copies = []
            spans = {
                request: Span([token], spans[request].stop, self._shadows[request].pages)
                for request, token in tokens.items()
                if depth + 1 < len(wanted[request])
            }

    def forget(self, request: Request) -> None:
        if shadow := self._shadows.pop(request, None):
            self._pages.release(shadow)

    def close(self) -> None:
        self._runner.close()

    def _shadow(
        self, request: Request, drafts: int, copies: list[tuple[int, int]]
    ) -> Request | None:
        """With the request's tokens, and pages for those and its drafts."""
        shadow = self._shadows.get(request) or Request(
            [], Sampling(), max_tokens=0, salt=request.salt
        )
        # The larger model may have more rows of padding, and a prompt of ids may name them.
        last = self._vocabulary - 1
        shadow.tokens.extend(min(token, last) for token in request.tokens[len(shadow.tokens) :])
        if not (shadow.pages or self._pages.admit(shadow, copies)):
            return None
        self._shadows[request] = shadow
        return shadow if self._pages.grow(shadow, beyond=drafts) else None

    def _pass(
        self, spans: Mapping[Request, Span], copies: Sequence[tuple[int, int]], depth: int
    ) -> dict[Request, int]:
        """The next token of each that has caught up."""
        to_sample, row = {}, -1
        for request, span in spans.items():
            row += len(span.tokens)
            if span.stop == len(request.tokens) + depth:
                to_sample[request] = draft_sampler_input(request, row, span.stop)
        if not spans:
            return {}
        batch = assemble(spans.values(), list(to_sample.values()), copies)
        results = self._runner.collect(self._runner.submit(batch), {})
        pairs = zip(to_sample, results, strict=True)
        return {r: d.token for r, d in pairs if not d.fault and d.token < self._vocabulary}
