// The little that has to happen in the browser, because the server would learn of it too late, or not at all.
window.kindling = (() => {
  const KEPT = "kindling-tab", CLOSED = "kindling-closed-tab";
  let defaults;

  // Each tab keeps its own values. A new tab takes over from the one that was closed last, if none has yet.
  addEventListener("pagehide", () => sessionStorage[KEPT] && (localStorage[CLOSED] = sessionStorage[KEPT]));

  // Gradio's loading animation goes on unseen for good. So while nothing happens, its frames are made to wait.
  const nextFrame = requestAnimationFrame.bind(window);
  let lastActive = 0;
  const noteActivity = () => (lastActive = performance.now());
  for (const type of ["pointerdown", "keydown", "scroll"]) addEventListener(type, noteActivity, true);
  window.requestAnimationFrame = (draw) =>
    performance.now() - lastActive < 2000 ? nextFrame(draw) : (setTimeout(nextFrame, 500, draw), 0);

  new MutationObserver(() => {
    noteActivity();
    // Gradio's chat windows scroll, and so have to be reachable by keyboard.
    for (const log of document.querySelectorAll("[role=log]:not([tabindex])")) log.tabIndex = 0;
  }).observe(document, { childList: true, subtree: true });

  // Gradio reads a message box a moment after Enter or Send, when the next keys may be in it. So it is read here.
  const sent = new WeakMap();
  const noteMessage = ({ type, key, shiftKey, target }) => {
    const isSending = type === "click" ? target.closest(".submit-button") : key === "Enter" && !shiftKey;
    const box = isSending && target.closest(".block")?.querySelector("textarea");
    if (box) sent.set(box, [box.value.slice(0, box.selectionEnd), box.value.slice(box.selectionEnd)]);
  };
  for (const type of ["keypress", "click"]) addEventListener(type, noteMessage, true);

  return {
    // A value is kept only while its default stays, since a flag of a restarted server may have changed that.
    restore(values) {
      const own = sessionStorage[KEPT], closed = localStorage[CLOSED];
      if (!own || own === closed) localStorage.removeItem(CLOSED);
      const kept = JSON.parse((sessionStorage[KEPT] = own ?? closed ?? "[]"));
      defaults = values;
      return values.map((value, at) => (kept.length === values.length && kept[at][0] === value ? kept[at][1] : value));
    },

    keep(values) {
      if (defaults) sessionStorage[KEPT] = JSON.stringify(defaults.map((value, at) => [value ?? null, values[at]]));
    },

    // Take a message out of its box at once. A second click then finds nothing, and what is typed next at the caret stays.
    take(id, limit) {
      const box = document.querySelector(`#${id} textarea`), [head, tail] = sent.get(box) ?? ["", ""], text = head + tail;
      sent.delete(box);
      if (!text || !box.value.startsWith(head) || !box.value.slice(head.length).endsWith(tail)) return "";
      if (text.length > limit) return "-".repeat(limit + 1); // The server refuses that, and the text stays.
      box.value = box.value.slice(head.length, box.value.length - tail.length);
      box.dispatchEvent(new Event("input", { bubbles: true }));
      return text;
    },

    // Tell the server of a click on a button, or of an edited text, inside a piece of HTML.
    listen(element, trigger) {
      element.addEventListener("click", ({ target }) => {
        const button = target.closest("button[data-action]");
        if (button) trigger("click", { fields: { ...button.dataset } });
      });
      element.addEventListener("change", ({ target }) => {
        trigger("click", { fields: { ...target.dataset, text: target.value } });
      });
    },
  };
})();
