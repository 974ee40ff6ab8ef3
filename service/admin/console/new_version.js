// Asks for a new version, by an upload or an edit. It is stored without traffic first, so that the server can say what
// making it live would break while that can still be declined.

import { shares, trafficOf } from "./aliases.js";
import { call, describe } from "./api.js";
import { destination } from "./destination.js";
import { ask, notify, notifyDone } from "./dialogs.js";
import { h, problem, warnings } from "./dom.js";
import { aliasPath } from "./preview.js";
import { change } from "./sending.js";

const isLive = ({ aliases, version }) => shares(aliases.live)[0].join() === `${version},1`;

const makeLive = (model) =>
  change("PUT", aliasPath(model, "live"), { json: { version: model.version }, headers: { "If-Match": model.etag } });

async function objectionsTo(model, { before, deleted }) {
  const check = await call("POST", `${aliasPath(model, "live")}/check`, { json: { version: model.version } });
  const [was, now] = [before, model].map(({ aliases }) => trafficOf(aliases.live));
  return [
    ...(was === now ? [] : [`Meanwhile, live has been moved from ${was} to ${now}.`]),
    // The user has agreed to these already.
    ...check.warnings.filter((text) => !deleted.some((each) => text.startsWith(`version ${each} will be deleted`))),
  ];
}

async function insist({ model, refusal, objections }) {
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
      refusal && problem(refusal),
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
async function deliver(target, { send, doubts, whyNotLive }, closed) {
  const { name, before, activate } = target;
  // First, since storing an edit may delete its parent.
  const refusal = activate ? await whyNotLive() : null;
  const reply = await send(name, closed);
  const outcome = { reply, isRepeat: before?.versions.includes(reply.version), cautions: doubts(reply) };
  try {
    const model = await describe(`${name}:${reply.version}`);
    // The rest are the version's own, and are shown with it.
    outcome.cautions.push(...reply.warnings.filter((text) => !model.warnings.includes(text)));
    if (!activate || isLive(model)) return outcome;
    const repeat = `Version ${model.version} has these files already, so this would only move the traffic.`;
    const objections = [
      ...(outcome.isRepeat ? [repeat] : []),
      ...outcome.cautions,
      ...(await objectionsTo(model, target)),
    ];
    if (!refusal && !objections.length) return { ...outcome, moved: await makeLive(model) };
    if (closed.aborted) return { ...outcome, cautions: refusal ? [refusal.message, ...objections] : objections };
    return { ...outcome, question: { model, refusal, objections } };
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
 * `doubts(reply)` lists what the user should know before it gets traffic, and `whyNotLive()` resolves to the error that
 * the server would give if it did activate it. `done` is a word such as "saved".
 */
export async function askForVersion({
  suggested,
  shown,
  above,
  below,
  done,
  send,
  doubts = () => [],
  whyNotLive = () => null,
  ...dialog
}) {
  const target = await destination(suggested, shown);
  // After a lost reply, what has changed may be this very version.
  let mayBeStored = false;

  async function submit(closed) {
    if (!mayBeStored) await target.verify();
    return deliver(target.read(), { send, doubts, whyNotLive }, closed).catch((error) => {
      mayBeStored ||= error.isUnanswered;
      throw error;
    });
  }

  const outcome = await ask({ ...dialog, body: [above, target.fields, below], submit });
  if (!outcome) return;
  report({ ...outcome, ...(outcome.question && (await insist(outcome.question))) }, done);
  return outcome.reply;
}
