// The open chat's turns. The view follows their end until the reader scrolls away.

import { $ } from "./dom.js";
import { TurnView } from "./turn.js";

const NEAR = 32; // pixels

export class Transcript {
  #views = [];
  #scroller = $("#scroller");
  #following = true;
  #top = 0;
  #actions;

  constructor(actions) {
    this.#actions = actions;
    this.#scroller.onscroll = () => this.#scrolled();
    $("#to-end").onclick = () => this.follow();
    // Opening a thought is a wish to read it from its start.
    $("#turns").addEventListener("click", ({ target }) => {
      if (target.closest("details:not([open]) > summary")) this.#following = false;
    });
    const observer = new ResizeObserver(() => (this.#following ? this.follow() : this.#scrolled()));
    observer.observe($("#turns"));
    observer.observe(this.#scroller);
  }

  show({ data: { turns }, running }) {
    const stale = this.#views.findIndex((view, index) => view.turn !== turns[index]);
    if (stale >= 0) this.forget(stale);
    for (const turn of turns.slice(this.#views.length)) {
      const { onRetry, onChoose } = this.#actions;
      this.#views.push(new TurnView(turn, { onRetry, onChoose: (index) => onChoose(turn, index) }));
      $("#turns").append(this.#views.at(-1).element);
    }
    for (const view of this.#views) {
      const last = view.turn === turns.at(-1);
      view.update({ last, running: last && running !== null });
    }
    $("#welcome").hidden = turns.length > 0;
  }

  /** Updates only the reply that is being written. */
  showProgress() {
    this.#views.at(-1).update({ last: true, running: true });
  }

  forget(from = 0) {
    for (const view of this.#views.splice(from)) view.element.remove();
  }

  follow() {
    this.#following = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#scrolled();
  }

  #scrolled() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const atEnd = scrollHeight - scrollTop - clientHeight < NEAR;
    if (atEnd) this.#following = true;
    else if (scrollTop < this.#top) this.#following = false;
    this.#top = scrollTop;
    $("#to-end").hidden = this.#following;
  }
}
