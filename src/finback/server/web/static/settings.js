// The settings dialog, the Think switch and the theme.

import { $ } from "./dom.js";
import { notify } from "./notices.js";
import { Settings } from "./store.js";

export const settings = new Settings();

const dialog = $("#settings");
const form = $("form", dialog);
const fields = [...form.querySelectorAll("input, textarea, select")];
let opened;

const valueOf = ({ type, value }) => (type !== "number" ? value : value === "" ? null : Number(value));

function apply() {
  const { theme, think } = settings.values;
  document.documentElement.dataset.theme = theme;
  $("#think").setAttribute("aria-pressed", think);
}

function change(changes) {
  if (!settings.change(changes)) {
    const why = "the browser's store is full or off, or a newer Finback wrote them";
    notify("settings", `The settings hold for this page only: ${why}.`);
  }
  apply();
}

$("#open-settings").onclick = () => {
  opened = settings.values;
  for (const field of fields) field.value = opened[field.name] ?? "";
  dialog.showModal();
};
form.onsubmit = () => {
  // Only what was edited, so that another tab's changes stay.
  const edited = fields.filter((field) => valueOf(field) !== opened[field.name]);
  change(Object.fromEntries(edited.map((field) => [field.name, valueOf(field)])));
};
form.elements.cancel.onclick = () => dialog.close();
$("#think").onclick = () => change({ think: !settings.values.think });
addEventListener("storage", apply);
apply();
