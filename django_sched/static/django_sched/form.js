"use strict";
// While a task is typed: its action's signature, its next times, its pairings, and what a pause would do.
{
  const { preview, task } = document.querySelector("[data-preview]").dataset;
  const form = document.getElementById("task_form");
  const FIELDS = ["schedule", "timezone", "starts_at_0", "starts_at_1", "ends_at_0", "ends_at_1"];
  let timer, asked, request;

  function describeAction() {
    const { action } = form.elements;
    const option = [...(action?.list.options ?? [])].find((each) => each.value === action.value.trim());
    const card = document.getElementById("sched-action-help");
    card.hidden = !option;
    if (!option) return;
    const { signature, doc } = option.dataset;
    card.querySelector("code").textContent = option.value + (signature.startsWith("(") ? "" : " ") + signature;
    card.querySelector("p").textContent = doc;
  }

  function question() {
    const typed = new FormData(form);
    const query = new URLSearchParams([["task", task], ...FIELDS.map((name) => [name, typed.get(name) ?? ""])]);
    if (!typed.has("enabled")) query.set("pausing", "");
    for (const [name, value] of typed) {
      const row = name.match(/^(dependencies-\d+-)prerequisite$/)?.[1];
      if (row && value && !typed.has(`${row}DELETE`)) query.append("after", `${value}:${typed.get(`${row}delay`)}`);
    }
    return `${preview}?${query}`;
  }

  async function showPreview() {
    if (asked === question()) return;
    asked = question();
    request?.abort();
    request = new AbortController();
    try {
      const answer = await djangoSched.fetchPage(asked, request.signal);
      for (const part of [...answer.body.children]) djangoSched.swap(document.getElementById(part.id), part);
    } catch (error) {
      if (error.name !== "AbortError") asked = null; // the next keystroke asks again
    }
  }

  function changed() {
    describeAction();
    clearTimeout(timer);
    timer = setTimeout(showPreview, 150);
  }

  if (form.elements.schedule) {
    django.jQuery(form).on("input change", changed); // the autocomplete tells only jQuery
    document.addEventListener("formset:removed", changed);
    changed();
  }
}
