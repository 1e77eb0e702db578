// Lists the models, waits while the server is down or loading, and asks for the API key.

import { hasKey, listModels, render, setKey } from "./api.js";
import { $ } from "./dom.js";

const RETRY_MS = 2000;
const STATES = { 0: "Cannot reach the server", 401: "Needs a key", 503: "The model is not ready…" };

const dialog = $("#unlock");
let timer;
let connected = null;

/** Fires "change" after each check of the server, and "restored" when the server is back. */
export const connection = Object.assign(new EventTarget(), { models: [], trouble: "Connecting…" });

/** Returns the model of that name, or the server's first model if there is none. */
export const findModel = (name) => connection.models.find(({ id }) => id === name) ?? connection.models[0];

/** Connects and lists the models again, since a restart may have changed them. */
export async function connect(signal) {
  try {
    connection.models = await listModels(signal);
    if (!connection.models.length) throw new Error("No model is here. Run: finback models pull r1-1.5b");
    connection.trouble = null;
    // The server starts its renderer on first use, so start it now rather than in mid-reply.
    if (!connected) render("").catch(() => {});
    const restored = connected === false;
    connected = true;
    if (restored) connection.dispatchEvent(new Event("restored"));
  } catch (error) {
    if (!signal?.aborted) failed(error);
    throw error;
  } finally {
    connection.dispatchEvent(new Event("change"));
  }
}

export const tryToConnect = () => connect().catch(() => {});

function failed(error) {
  connected = false;
  connection.trouble = STATES[error.status] ?? error.message;
  clearTimeout(timer);
  if (error.status !== 401) {
    timer = setTimeout(tryToConnect, RETRY_MS);
  } else if (!dialog.open) {
    $("#unlock-hint").textContent = hasKey()
      ? "The server refused that key."
      : "It is kept until this tab closes.";
    dialog.showModal();
  }
}

$("form", dialog).onsubmit = ({ target }) => {
  setKey(target.elements.key.value.trim());
  target.reset();
  tryToConnect();
};
