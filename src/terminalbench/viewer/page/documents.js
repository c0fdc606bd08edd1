// Where the page is, which its address holds in full, and the documents that it shows.

const embedded = JSON.parse(document.getElementById("embedded")?.textContent ?? "null");

const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const link = (target) =>
  `#${new URLSearchParams(Object.entries(target).filter(([, value]) => value))}`;
const notePlace = (changes) => history.replaceState(history.state, "", link({ ...place(), ...changes }));

class NotConnected extends Error {}

async function load(...request) {
  if (!embedded) {
    const reply = await fetch(`document?${new URLSearchParams(request.map((word) => ["of", word]))}`)
      .catch(() => Promise.reject(new NotConnected("The server does not answer.")));
    if (!reply.ok) throw new Error(await reply.text());
    return reply.json();
  }
  const packed = embedded[request.join("\0")];
  if (!packed) return null;
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(unpacked).json();
}

// Gives a function like `load`, which takes a version first, and asks again only for a new one.
function loader() {
  const held = new Map();
  return async (version, ...request) => {
    const key = request.join("\0");
    if (held.get(key)?.version !== version) held.set(key, { version, content: await load(...request) });
    return held.get(key).content;
  };
}

function findRun(runs, key) {
  const run = runs.find((each) => each.key === key);
  if (!run) throw new Error(`The run ${key} is not here. It was removed, or is not among those shown.`);
  return run;
}
