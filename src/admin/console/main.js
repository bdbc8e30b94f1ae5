// Signing in.

/** @import {Identity} from "./types" */
import { h, render } from "preact";
import { read, token, Unauthorized } from "./api.js";
import { Shell } from "./shell.js";
import { html } from "./view.js";

const RETRY_MS = 2000;
const root = /** @type {HTMLElement} */ (document.getElementById("app"));
let retry = 0;

async function enter() {
  clearTimeout(retry);
  /** @type {Identity} */
  let me;
  try {
    me = await read("whoami");
  } catch (error) {
    if (error instanceof Unauthorized) token.forget();
    else retry = setTimeout(enter, RETRY_MS);
    return showSignIn(/** @type {Error} */ (error).message);
  }
  render(h(Shell, { me }), root);
}

function showSignIn(problem = "") {
  const onSubmit = (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    const form = /** @type {HTMLFormElement} */ (event.target);
    const typed = `${new FormData(form).get("token")}`.trim();
    form.reset();
    if (!/^[ -~]+$/.test(typed)) return showSignIn("That is not a token.");
    token.set(typed);
    enter();
  };
  const form = html`
    <form id="sign-in" class="card" onSubmit=${onSubmit}>
      <img src="console/icon.svg" alt="" width="44" height="44" />
      <h1>Sign in to Postern</h1>
      <label>Paste your token
        <input id="token" name="token" type="password" autocomplete="off" required />
      </label>
      <p id="sign-in-error" class="bad" role="alert">${problem}</p>
      <button class="primary">Sign in</button>
      <small>Use a named token, or <code>admin.token</code> from the state folder. On the same machine, <code>postern console</code> signs you in.</small>
    </form>`;
  render(form, root);
  document.getElementById("token")?.focus();
}

/** `postern console` posts a token. It also prints an address with the token of the user's runs. */
function takeToken() {
  const posted = document.body.dataset.token;
  const given = posted ?? /^#token=(.*)/.exec(location.hash)?.[1];
  if (given === undefined) return false;
  delete document.body.dataset.token;
  token.set(new URLSearchParams(`token=${given}`).get("token") ?? "");
  // This also keeps a reload from posting again.
  history.replaceState(null, "", "#/");
  return true;
}

addEventListener("hashchange", () => takeToken() && location.reload());
takeToken();
if (token.get()) enter();
else showSignIn();
