// A table as CSV, by the rules of the server's own: every digit stays, and no text reads as a formula.

import { inline } from "./json.js";

const FORMULA = /^([\t\r]|\s*[-+=@])/;
// These begin like formulas, but a spreadsheet reads them as they are.
const NUMBER_OR_DASH = /^ *([-+](\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?|-) *$/;

function cell(value) {
  if (typeof value !== "string") return value == null ? "" : inline(value);
  const text = FORMULA.test(value) && !NUMBER_OR_DASH.test(value) ? `'${value}` : value;
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

// A blank line would not be read back as a row.
export const toCsv = (rows) => rows.map((row) => `${row.map(cell).join(",") || '""'}\n`).join("");
