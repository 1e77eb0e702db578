// The header above the conversation: the model, a model picker, and how full the context is.

import { connection } from "./connection.js";
import { $, figure } from "./dom.js";

const picker = $("#picker");
let listed = null;

export function showHeader(model, used, onPick) {
  const { models, trouble } = connection;
  const names = models.map(({ id }) => id);
  if (`${names}` !== listed) picker.replaceChildren(...names.map((name) => new Option(name, name)));
  listed = `${names}`;
  picker.hidden = trouble !== null || names.length < 2;
  picker.value = model?.id;
  picker.onchange = () => onPick(picker.value);
  $("#model").textContent = trouble ?? model.id;
  $("#model").classList.toggle("unseen", !picker.hidden);

  $("#context").hidden = !(model && used);
  if (!(model && used)) return;
  Object.assign($("#context meter"), { max: model.max_model_len, value: used });
  $("#context span").textContent = `${figure(used)} / ${figure(model.max_model_len)}`;
}
