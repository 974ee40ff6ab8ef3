// The server writes "cause; remedy, or remedy" for programs and shells. A page's user can follow only some of that.

const HEADERS = /If-Match|ETag|Idempotency-Key|Content-Type|Authorization:|Accept:/;
const QUERY =
  /(?:in|out of) the query|the query (?:gives|has `)|query parameter|\b(?:activate|all|assets)=[a-z]|`activate`/;
const PARTS = /multipart|`data` (?:part|file)|\bpart (?:named )?`/;
const ROUTES = /\b(?:GET|POST|PUT|PATCH|DELETE)\b|(?:^|\s)\/(?:docs|predict|v\d)\b/;
const COMMANDS = /\bcurl\b|(?:^|[\s`(])(?:-F |--[a-z])|`ortserve /;

const isAboutRequest = (text) => [HEADERS, QUERY, PARTS].some((pattern) => pattern.test(text));
const isForCallers = (text) => isAboutRequest(text) || ROUTES.test(text) || COMMANDS.test(text);

// What is done here instead. Other advice for callers is left out.
const IN_THE_CONSOLE = [
  [/has changed since If-Match.*/, "has been changed since this page showed it. Close this to see it as it is now."],
  [/^there is no route.*/, "The server has nothing at that address; check the name, or reload the page."],
  [/^the request with this Idempotency-Key.*/, "This has been done already; close this to see the result."],
  [/^the key is missing or wrong.*/, "This needs a key; enter it under Key."],
  [/send each as a multipart.*/, "choose them together with the model"],
  [/upload them as `data` parts/, "choose them together with the model"],
  [/, and send it as `Authorization.*/, ""],
  [/load it with POST \S+/, "load it through the repository API, or upload a version"],
  [/to change what is live, use `ortserve.*/, "change what is live in Versions"],
  [/cancel it with (?:DELETE|`ortserve).*/, "cancel it in Live"],
];
const UNFORESEEN = "The server did not understand this page; reload it, and try again.";

// A user's own text, which the server always quotes.
const QUOTED = /(?<!\w)'(?:\\.|[^'\\])*'/g;
// A parenthesis, or an example at the end.
const ASIDE = / \([^()]*\)|, as (?:with|in) .*/g;

const withoutAsides = (text) => text.replace(ASIDE, (aside) => (isForCallers(aside) ? "" : aside));

const followable = (remedies) =>
  remedies
    .split(", or ")
    .map(withoutAsides)
    .filter((remedy) => !isForCallers(remedy))
    .join(", or ");

/** A message of the server's, without its advice for callers of the API and users of the command line. */
export function forPage(message) {
  const quoted = [];
  const masked = message.replaceAll("\0", "").replace(QUOTED, (text) => `\0${quoted.push(text) - 1}\0`);
  const [first, ...remedies] = IN_THE_CONSOLE.reduce((text, rule) => text.replace(...rule), masked).split("; ");
  const cause = withoutAsides(first);
  // The page made the request, so its form is nothing that the user could mend.
  if (isAboutRequest(cause)) return UNFORESEEN;
  const kept = [cause, ...remedies.map(followable)].filter(Boolean).join("; ");
  return kept.replace(/\0(\d+)\0/g, (_, index) => quoted[index]);
}
