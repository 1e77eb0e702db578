// The list of chats: a column on a wide screen, and a drawer on a narrow one.

import { $, fromTemplate } from "./dom.js";

const sidebar = $("#sidebar");
let listed = null;

function closeDrawer() {
  if (sidebar.matches(":popover-open")) sidebar.hidePopover();
}

sidebar.addEventListener("click", ({ target }) => target.closest("a, button") && closeDrawer(), true);
matchMedia("(width > 48rem)").onchange = closeDrawer;

export function listChats(chats, open, onDelete) {
  // Rebuilding the list would take the keyboard's focus out of it.
  const wanted = JSON.stringify(chats.map((chat) => [chat.id, chat.title]));
  if (wanted !== listed) $("#chats").replaceChildren(...chats.map((chat) => row(chat, onDelete)));
  listed = wanted;
  $("#chats").querySelectorAll("a").forEach((link, index) => {
    link.setAttribute("aria-current", chats[index] === open ? "page" : "false");
  });
}

function row({ id, title }, onDelete) {
  const item = fromTemplate("chat-row");
  Object.assign($("a", item), { href: `#${id}`, textContent: title, title });
  $("button", item).setAttribute("aria-label", `Delete ${title}`);
  $("button", item).onclick = () => onDelete(id);
  return item;
}
