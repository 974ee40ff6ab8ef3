// Asks for a new version, by an upload or an edit. It is stored without traffic first, so that the server can say what
// making it live would break while that can still be declined.

import { shares, trafficOf } from "./aliases.js";
import { call, describe, modelPath } from "./api.js";
import { destination } from "./destination.js";
import { ask, notify, notifyDone } from "./dialogs.js";
import { h, warnings } from "./dom.js";
import { change } from "./sending.js";

const livePath = ({ name }) => `${modelPath(name)}/aliases/live`;
const isLive = ({ aliases, version }) => shares(aliases.live)[0].join() === `${version},1`;

const makeLive = (model) =>
  change("PUT", livePath(model), { json: { version: model.version }, headers: { "If-Match": model.etag } });

async function objectionsTo(model, doomed) {
  const check = await call("POST", `${livePath(model)}/check`, { json: { version: model.version } });
  // The user has agreed to these already.
  return check.warnings.filter((text) => !doomed.some((each) => text.startsWith(`version ${each} will be deleted`)));
}

async function insist(model, objections) {
  const outcome = { cautions: [] };
  const submit = () =>
    makeLive(model).catch((failure) => {
      outcome.failure = failure;
      throw failure;
    });
  const moved = await ask({
    title: `Make version ${model.version} live?`,
    body: [
      h("p", {}, `It is stored, and requests for ${model.name} still go to ${trafficOf(model.aliases.live)}.`),
      // Those of an edit say how far its answers are off.
      warnings([...objections, ...(model.parent ? model.warnings : [])]),
    ],
    action: "Make it live anyway",
    decline: "Keep it without traffic",
    dangerous: true,
    submit,
  });
  return moved ? { moved, cautions: [] } : outcome;
}

/** Stores the version, and moves the traffic if that is wanted and nothing speaks against it. */
async function deliver({ name, known, activate, doomed }, { send, doubts }, closed) {
  const reply = await send(name, closed);
  const outcome = { reply, isRepeat: known.includes(reply.version), cautions: doubts(reply), objections: [] };
  try {
    const model = await describe(`${name}:${reply.version}`);
    // The rest are the version's own, and are shown with it.
    outcome.cautions.push(...reply.warnings.filter((text) => !model.warnings.includes(text)));
    if (!activate || isLive(model)) return outcome;
    const repeat = `These files are version ${model.version} already, so this upload would only move the traffic.`;
    const objections = [
      ...(outcome.isRepeat ? [repeat] : []),
      ...outcome.cautions,
      ...(await objectionsTo(model, doomed)),
    ];
    if (objections.length) return { ...outcome, model, objections, isAttended: !closed.aborted };
    return { ...outcome, moved: await makeLive(model) };
  } catch (error) {
    // The version exists, so the dialog must not offer to send it again.
    return { ...outcome, failure: error };
  }
}

function report({ reply, isRepeat, moved, failure, cautions }, done) {
  const { name, version, aliases } = reply;
  const stored = isRepeat
    ? `${name} already has these files, as version ${version}.`
    : `${name} version ${version} is ${done}.`;
  let traffic = isLive(reply) ? "It is live." : `Requests still go to ${trafficOf(aliases.live)}.`;
  if (moved) traffic = `It is live now, instead of ${trafficOf(aliases.live)}.`;
  if (failure) notify(`${stored} See Versions for where the traffic goes.`, [...cautions, failure.message]);
  else notifyDone(`${stored} ${traffic}`, cautions);
}

/**
 * Resolves to the reply of `send(name, closed)`, which must not activate the version, or to undefined.
 * `doubts(reply)` lists what the user should know before it gets traffic. `done` is a word such as "saved".
 */
export async function askForVersion({ suggested, shown, above, below, done, send, doubts = () => [], ...dialog }) {
  const target = await destination(suggested, shown);
  const outcome = await ask({
    ...dialog,
    body: [above, target.fields, below],
    submit: async (closed) => deliver(await target.read(), { send, doubts }, closed),
  });
  if (!outcome) return;
  const { model, objections, isAttended } = outcome;
  if (isAttended) report({ ...outcome, ...(await insist(model, objections)) }, done);
  else report(objections.length ? { ...outcome, cautions: objections } : outcome, done);
  return outcome.reply;
}
