// Where the page is, which its address holds in full, and the documents that it shows.

const embedded = JSON.parse(document.getElementById("embedded")?.textContent ?? "null");

const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const link = (target) =>
  `#${new URLSearchParams(Object.entries(target).filter(([, value]) => value))}`;
const notePlace = (changes) => history.replaceState(null, "", link({ ...place(), ...changes }));

async function load(...request) {
  if (!embedded) {
    const reply = await fetch(`document?${new URLSearchParams(request.map((word) => ["of", word]))}`);
    if (!reply.ok) throw new Error(await reply.text());
    return reply.json();
  }
  const packed = embedded[request.join("\0")];
  if (!packed) return null;
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(unpacked).json();
}
