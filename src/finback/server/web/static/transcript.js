// The open chat's turns. The view follows their end until the reader scrolls away.

import { $ } from "./dom.js";
import { branch, shownReply, versions } from "./tree.js";
import { TurnView } from "./turn.js";

const NEAR = 32; // pixels

export class Transcript {
  #views = [];
  #scroller = $("#scroller");
  #following = true;
  #held = false;
  #top = 0;
  #actions;

  constructor(actions) {
    this.#actions = actions;
    this.#scroller.onscroll = () => this.#scrolled();
    $("#to-end").onclick = () => this.follow();
    // A reader who opens a thought wants to read it from the start, so stop following.
    $("#turns").addEventListener("click", ({ target }) => {
      if (target.closest("details:not([open]) > summary")) this.#following = false;
    });
    // A button that scrolled away under the pointer would miss its click.
    $("#turns").onpointerover = ({ target }) => (this.#held = !!target.closest("figcaption button"));
    $("#turns").onpointerout = () => (this.#held = false);
    const observer = new ResizeObserver(() =>
      this.#following && !this.#held ? this.follow() : this.#scrolled(),
    );
    observer.observe($("#turns"));
    observer.observe(this.#scroller);
  }

  show({ data, running }) {
    const turns = branch(data.turns);
    const stale = this.#views.findIndex((view, index) => view.turn !== turns[index]);
    if (stale >= 0) this.forget(stale);
    for (const turn of turns.slice(this.#views.length)) {
      this.#views.push(new TurnView(turn, this.#actions));
      $("#turns").append(this.#views.at(-1).element);
    }
    const leftOut = turns.length ? shownReply(turns.at(-1)).left_out : 0;
    this.#views.forEach((view, index) => {
      const last = index === turns.length - 1;
      const place = { number: index + 1, last, leftOut: index < leftOut, locked: running !== null };
      view.showQuestion(versions(data.turns, view.turn), place);
      view.showReply(last && running !== null, this.#following);
    });
    $("#welcome").hidden = turns.length > 0;
  }

  /** Updates only the reply that is being written. */
  showProgress() {
    this.#views.at(-1).showReply(true, this.#following);
  }

  /** Retries the replies that could not be rendered while the server was down. */
  rerender() {
    for (const view of this.#views) view.forgetReply();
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
