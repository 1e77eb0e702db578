// Finds the model: waits while the server is away or loading, and asks for the key.

import { hasKey, modelName, render, setKey } from "./api.js";
import { $ } from "./dom.js";

const RETRY_MS = 2000;
const STATES = { 0: "Cannot reach the server", 401: "Needs a key", 503: "The model is not ready…" };

const dialog = $("#unlock");
let timer;
let connected = null;

/** Sends "restored" when the server answers again after it did not. */
export const connection = new EventTarget();

/** Gives the model's name. It is asked for each time, as a restart may have changed it. */
export async function connect(signal) {
  try {
    const name = await modelName(signal);
    $("#model").textContent = name;
    // The server starts its renderer on first use; better now than in mid-reply.
    if (!connected) render("").catch(() => {});
    if (connected === false) connection.dispatchEvent(new Event("restored"));
    connected = true;
    return name;
  } catch (error) {
    if (!signal?.aborted) failed(error);
    throw error;
  }
}

export const tryToConnect = () => connect().catch(() => {});

function failed(error) {
  connected = false;
  $("#model").textContent = STATES[error.status] ?? error.message;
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
