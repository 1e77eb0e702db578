// Ties the parts together: which chat is open, and what the user's actions do to it.

import "./clicks.js";
import { Composer } from "./composer.js";
import { connect, connection, findModel, tryToConnect } from "./connection.js";
import { $, announce, attempt, counted, figure } from "./dom.js";
import { handOver, pickOnClick, readText } from "./files.js";
import { generate, hurry } from "./generate.js";
import { showHeader } from "./header.js";
import { notify, withdraw } from "./notices.js";
import { fittedRequest } from "./request.js";
import { allowThinking, changeSettings, settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Chat, Chats, Drafts, isDraftKey } from "./store.js";
import { Transcript } from "./transcript.js";
import * as tree from "./tree.js";
import { outcome } from "./turn.js";

const SAVE_EVERY_MS = 5000;
const DOWNLOAD = { label: "Download chats", run: download };

const chats = new Chats();
const drafts = new Drafts();
const composer = new Composer(drafts, {
  onSend: send,
  onStop: () => open.running?.abort(),
  onHurry: () => hurry(lastReply),
});
const sidebar = new Sidebar({ onSearch: draw, onRename: rename, onDelete: remove });
const transcript = new Transcript({
  onEdit: send,
  onRetry: (turn) => answer(open, turn),
  onChoose: (turn, index) => alter(() => (turn.shown = index)),
  onVersion: (turn) => alter(() => tree.choose(open.data.turns, turn)),
});
const deleted = []; // chats that Undo can restore, each with its unsent text
const awaitingKey = new Set(); // chats whose last reply was refused for lack of an API key
let open = new Chat();
let lastReply = null; // of the branch that is shown
let frame = null;
let storeFull = false;

const modelOf = (chat) => findModel(chat.data.model ?? settings.values.model);
const isKept = (chat) => chats.get(chat.id) === chat;

function draw() {
  if (!isKept(open) && open.data.turns.length) open = new Chat(); // deleted, here or in another tab
  history.replaceState(null, "", isKept(open) ? `#${open.id}` : location.pathname);
  document.title = isKept(open) ? `${open.title} · Finback` : "Finback";
  const replies = tree.branch(open.data.turns).map(tree.shownReply);
  lastReply = replies.at(-1);
  showHeader(modelOf(open), replies.findLast((reply) => reply.context_used)?.context_used, pickModel);
  allowThinking(modelOf(open)?.thinks ?? true);
  sidebar.show(chats.all, open);
  transcript.show(open);
  drawComposer();
}

function drawComposer() {
  const running = open.running !== null;
  const thinking = running && !!lastReply.reasoning && !lastReply.content;
  composer.show(isKept(open) ? open.id : "new", { running, thinking });
}

function drawProgress() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    if (open.running) transcript.showProgress();
    drawComposer();
  });
}

function openFromAddress() {
  open = chats.get(location.hash.slice(1)) ?? new Chat();
  draw();
  transcript.follow();
}

function save(chat) {
  if (chats.save(chat).forked) {
    notify("forked", "Another tab changed this chat too. Both versions are in the list.");
  }
  checkRoom();
  draw();
}

function checkRoom() {
  const wasFull = storeFull;
  storeFull = chats.all.some((chat) => chat.unsaved);
  if (!storeFull) withdraw("full");
  else if (!wasFull) {
    const text = "A chat is not saved: the browser's store is full or off. Deleting chats makes room.";
    notify("full", text, DOWNLOAD);
  }
}

function saveWhatIsAhead() {
  for (const chat of chats.all) if (chat.ahead) save(chat);
}

function alter(change) {
  change();
  save(open);
}

function pickModel(model) {
  changeSettings({ model }); // for new chats
  if (isKept(open)) alter(() => (open.data.model = model));
  else draw();
}

function send(message, edited) {
  answer(open, tree.ask(open.data.turns, message, edited));
}

/** Adds a reply to a turn. The reply keeps streaming if the user opens another chat. */
async function answer(chat, turn) {
  const reply = tree.addReply(chat.data.turns, turn);
  chat.data.updated = Date.now();
  const { signal } = (chat.running = new AbortController());
  awaitingKey.delete(chat);
  save(chat);
  transcript.follow();
  composer.focus();
  announce("The model is replying.");

  let model;
  try {
    await connect(signal);
    reply.model = chat.data.model = (model = modelOf(chat)).id;
    const turns = tree.branch(chat.data.turns);
    const [request, leftOut] = await fittedRequest(turns, settings.values, model, signal);
    reply.left_out = leftOut;
    await generate(reply, request, signal, drawProgress);
  } catch (error) {
    if (signal.aborted) reply.finish = "stopped";
    else if (error.isOverflow) Object.assign(reply, tooLong(model));
    else Object.assign(reply, { finish: "error", error: error.message });
    if (error.status === 401) awaitingKey.add(chat);
  }

  chat.running = null;
  if (isKept(chat)) save(chat);
  if (chat === open) announce(outcome(reply) || "The reply is ready.");
}

function tooLong({ max_model_len }) {
  const what = settings.values.system.trim() ? "With the system prompt, this" : "This";
  const error = `${what} is more than the model's context of ${figure(max_model_len)} tokens, so the model does not get it. Edit it, or ask something else.`;
  return { finish: "too_long", error, left_out: 0 };
}

function rename(chat, title) {
  chat.data.title = title;
  save(chat);
}

function remove(chat) {
  chats.remove(chat);
  chat.running?.abort();
  deleted.push([chat, drafts.get(chat.id)]);
  drafts.set(chat.id);
  saveWhatIsAhead();
  checkRoom();
  draw();
  offerUndo();
}

function offerUndo() {
  if (!deleted.length) return withdraw("deleted");
  const [chat, draft] = deleted.at(-1);
  const run = () => {
    deleted.pop();
    drafts.set(chat.id, draft);
    save((open = chat));
    offerUndo();
    composer.focus();
  };
  const notice = notify("deleted", `Deleted “${chat.title}”.`, { label: "Undo", run });
  $(".dismiss", notice).addEventListener("click", () => deleted.splice(0));
  $(".action", notice).focus();
}

function download() {
  handOver("finback-chats.json", chats.dump());
}

async function importChats([file]) {
  try {
    const text = await readText(file, "download");
    const { added, known, unreadable } = chats.restore(attempt(() => JSON.parse(text)) ?? {});
    if (!(added + known + unreadable)) throw new Error(`${file.name} holds no chats that Finback saved.`);
    const said = [`Imported ${counted(added, "chat")}.`];
    if (known) said.push(`Here already: ${known}.`);
    if (unreadable) said.push(`Damaged or from a newer Finback: ${unreadable}.`);
    notify("import", said.join(" "));
  } catch (error) {
    notify("import", error.message);
  }
  checkRoom();
  draw();
}

function load() {
  const known = chats.unreadable;
  chats.load();
  if (chats.unreadable > known) {
    const some = chats.unreadable === 1 ? "1 saved chat is" : `${chats.unreadable} saved chats are`;
    notify("unreadable", `${some} damaged or from a newer Finback, and left untouched.`, DOWNLOAD);
  }
}

$("#new-chat").onclick = () => {
  history.pushState(null, "", location.pathname);
  openFromAddress();
  composer.focus();
};
$("#download").onclick = download;
pickOnClick($("#import"), importChats);
addEventListener("hashchange", openFromAddress);
addEventListener("storage", ({ key }) => {
  if (isDraftKey(key)) return;
  load();
  draw();
});
connection.addEventListener("restored", () => {
  transcript.rerender();
  for (const chat of awaitingKey) {
    const turn = tree.branch(chat.data.turns).at(-1);
    if (isKept(chat) && tree.shownReply(turn).finish === "error") answer(chat, turn);
  }
  draw();
});
connection.addEventListener("change", draw);
addEventListener("beforeunload", (event) => {
  saveWhatIsAhead();
  if (storeFull || drafts.unsaved) event.preventDefault();
});
document.addEventListener("visibilitychange", saveWhatIsAhead);
setInterval(saveWhatIsAhead, SAVE_EVERY_MS);

load();
openFromAddress();
tryToConnect();
