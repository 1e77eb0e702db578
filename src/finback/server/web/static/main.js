// Ties the parts together: which chat is open, and what the user's actions do to it.

import { Composer } from "./composer.js";
import { connect, connection, tryToConnect } from "./connection.js";
import { $, announce } from "./dom.js";
import { newReply, newTurn } from "./format.js";
import { chatRequest, generate } from "./generate.js";
import { notify, withdraw } from "./notices.js";
import { settings } from "./settings.js";
import { listChats } from "./sidebar.js";
import { Chat, Chats } from "./store.js";
import { Transcript } from "./transcript.js";
import { outcome } from "./turn.js";

const SAVE_EVERY_MS = 5000;
const DOWNLOAD = { label: "Download chats", run: download };

const chats = new Chats();
const composer = new Composer({ onSend: send, onStop: () => open.running?.abort() });
const transcript = new Transcript({ onRetry: () => answer(open), onChoose: choose });
let open = new Chat();
let frame = null;
let storeFull = false;

function draw() {
  const kept = chats.get(open.id) === open;
  if (!kept && open.data.turns.length) open = new Chat(); // deleted, here or in another tab
  history.replaceState(null, "", kept ? `#${open.id}` : location.pathname);
  document.title = kept ? `${open.title} · Finback` : "Finback";
  listChats(chats.all, open, remove);
  transcript.show(open);
  composer.running = open.running !== null;
}

function drawProgress() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    if (open.running) transcript.showProgress();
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

function send(prompt) {
  open.data.turns.push(newTurn(prompt));
  answer(open);
}

/** Adds a reply to the last turn. It goes on being written if the user opens another chat. */
async function answer(chat) {
  const turn = chat.data.turns.at(-1);
  const reply = newReply();
  turn.replies = [...turn.replies.filter((old) => old.reasoning || old.content), reply];
  turn.shown = turn.replies.length - 1;
  chat.data.updated = Date.now();
  const { signal } = (chat.running = new AbortController());
  save(chat);
  transcript.follow();
  composer.focus();
  announce("The model is replying.");

  try {
    const request = { ...chatRequest(chat.data.turns, settings.values), model: await connect(signal) };
    await generate(reply, request, signal, drawProgress);
  } catch (error) {
    if (signal.aborted) reply.finish = "stopped";
    else Object.assign(reply, { finish: "error", error: error.message });
  }

  chat.running = null;
  if (chats.get(chat.id) === chat) save(chat);
  if (chat === open) announce(outcome(reply) || "The reply is ready.");
}

function choose(turn, index) {
  turn.shown = index;
  save(open);
}

function remove(id) {
  const chat = chats.get(id);
  chat.running?.abort();
  chats.remove(chat);
  saveWhatIsAhead();
  checkRoom();
  draw();
  const undo = () => {
    withdraw("deleted");
    open = chat;
    save(chat);
    composer.focus();
  };
  $(".action", notify("deleted", `Deleted “${chat.title}”.`, { label: "Undo", run: undo })).focus();
}

function download() {
  const href = URL.createObjectURL(new Blob([chats.dump()], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: "finback-chats.json" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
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
addEventListener("hashchange", openFromAddress);
addEventListener("storage", () => {
  load();
  draw();
});
connection.addEventListener("restored", () => {
  transcript.forget(); // what could not be rendered meanwhile now can
  draw();
});
addEventListener("beforeunload", (event) => {
  saveWhatIsAhead();
  if (storeFull) event.preventDefault();
});
document.addEventListener("visibilitychange", saveWhatIsAhead);
setInterval(saveWhatIsAhead, SAVE_EVERY_MS);

load();
openFromAddress();
tryToConnect();
