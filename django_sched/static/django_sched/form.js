"use strict";
// Leaving a form that has unsaved typing needs a yes.
{
  const form = document.querySelector(".sched-form");
  const values = () => JSON.stringify([...new FormData(form)].filter(([name]) => !/^(_|csrf)/.test(name)));
  const drawn = values();
  let submitted = false;
  djangoSched.hasTyping = () => "edited" in form.dataset || values() !== drawn;
  addEventListener("submit", (event) => (submitted = !event.defaultPrevented));
  addEventListener("pageshow", () => (submitted = false));
  addEventListener("beforeunload", (event) => !submitted && djangoSched.hasTyping() && event.preventDefault());
}

// While a task is typed: its action's signature and arguments, its next times, and its prerequisites.
if (document.querySelector("[data-preview]")) {
  const { preview, arguments: argumentsUrl, task, unsaved } = document.querySelector("[data-preview]").dataset;
  const form = document.getElementById("task_form");
  const PREVIEWED = /^(schedule|timezone|enabled|once|jitter|calendar|on_closed_day|(starts|ends)_at_\d)$/;
  const RETRY_MS = 3000;
  let timer, calendarEdits = 0;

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

  function previewUrl() {
    const typed = new FormData(form);
    const query = new URLSearchParams([["task", task], ["typed", calendarEdits], ...[...typed].filter(([name]) => PREVIEWED.test(name))]);
    for (const [name, value] of typed) {
      const row = name.match(/^(dependencies-\d+-)prerequisite$/)?.[1];
      if (!row || !value || typed.has(`${row}DELETE`)) continue;
      query.append("after", [value, ...["needs", "delay"].map((option) => typed.get(row + option))].join(":"));
    }
    return `${preview}?${query}`;
  }

  // Returns a function that fetches a URL unless it just has, and passes on only the latest answer.
  function latest(show, asked) {
    let request;
    return async (url) => {
      if (url === asked) return;
      asked = url;
      request?.abort();
      request = new AbortController();
      try {
        show(await djangoSched.fetchPage(url, request.signal));
        showFailure(false);
      } catch (error) {
        if (error.name === "AbortError") return;
        asked = null;
        showFailure(true);
        later(RETRY_MS);
      }
    };
  }

  function showFailure(failed) {
    document.getElementById("sched-preview-failed").hidden = !failed;
    for (const id of ["sched-times", "sched-pairings"]) document.getElementById(id).hidden = failed;
  }

  function actionUrl(action) {
    const fansOut = form.querySelector(".sched-edge-row:not(:has([name$=DELETE]:checked)) [name$=for_each]:checked");
    return `${argumentsUrl}?${new URLSearchParams({ task, action: action.trim(), item: fansOut ? "1" : "" })}`;
  }
  const loadPreview = latest((page) => djangoSched.update([...page.body.children].map(({ id }) => document.getElementById(id)), page));
  // What was typed for a parameter is kept while the action's name is being corrected.
  const typedNames = document.getElementById("sched-arguments")?.dataset.typed.split(" ").map((name) => `argument-${name}`) ?? [];
  const typedArguments = new Map([...new FormData(form)].filter(([name]) => typedNames.includes(name)));
  const loadArguments = latest((page) => {
    const fields = page.getElementById("sched-arguments");
    if (typedArguments.size && "unknown" in fields.dataset) return;
    for (const input of fields.querySelectorAll("[name^=argument-]")) input.value = typedArguments.get(input.name) ?? input.value;
    document.getElementById(fields.id).replaceWith(fields);
  }, actionUrl(form.elements._drawn_for?.value ?? ""));

  function later(delay) {
    clearTimeout(timer);
    timer = setTimeout(() => {
      loadPreview(previewUrl());
      if (form.elements.action) loadArguments(actionUrl(form.elements.action.value));
    }, delay);
  }

  function changed({ target }) {
    if (target.name?.startsWith("argument-")) typedArguments.set(target.name, target.value);
    if (target.closest("[name=calendar]")) calendarEdits++; // its pop-up may have changed its days
    describeAction();
    later(150);
  }

  function addEdge() {
    const total = form.elements["dependencies-TOTAL_FORMS"];
    const rows = document.getElementById("sched-edges");
    rows.insertAdjacentHTML("beforeend", document.getElementById("sched-new-edge").innerHTML.replaceAll("__prefix__", total.value++));
    rows.lastElementChild.dispatchEvent(new CustomEvent("formset:added", { bubbles: true, detail: {} }));
  }

  if (form.elements.schedule) {
    django.jQuery(form).on("input change", changed); // the autocomplete tells only jQuery
    document.getElementById("sched-add-edge").addEventListener("click", addEdge);
    document.addEventListener("submit", (event) => {
      if (event.target !== form && event.target.closest("#sched-page") && djangoSched.hasTyping() && !confirm(unsaved)) event.preventDefault();
    });
    describeAction();
    later(0);
  }
}
