// Calling the admin routes.

const TIMEOUT_MS = 15000;
export const SILENT = "Turnout does not answer.";

export function keyHeader() {
  const key = sessionStorage.getItem("key");
  return key ? { authorization: `Bearer ${key}` } : {};
}

export function refusalIn(body, status) {
  return Object.assign(new Error(body?.error?.message ?? `HTTP ${status}`), { status });
}

// A name goes in the query and `-` in its place, since a browser would take `..` for a step back.
export async function call(method, path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  const url = `admin/${path}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
  const signal = AbortSignal.timeout(TIMEOUT_MS); // Whatever takes longer is a job.
  let response, body;
  try {
    response = await fetch(url, { method, headers: keyHeader(), signal, cache: "no-store" });
    body = await response.json();
  } catch {
    throw new Error(SILENT);
  }
  if (response.ok) return body;
  throw refusalIn(body, response.status);
}
