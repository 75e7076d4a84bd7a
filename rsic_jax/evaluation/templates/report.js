const heatmapColor = {{ heatmap_color | tojson }};
const cardList = document.querySelector("main");
const cards = [...cardList.children];
const searchInput = document.getElementById("search");
const orderSelect = document.getElementById("order");
const stageSelect = document.getElementById("stage");
const countOutput = document.getElementById("visible-count");
const cardTexts = cards.map((card) => card.textContent.toLowerCase());

function filterCards() {
  const terms = searchInput.value.toLowerCase().split(/\s+/);
  cards.forEach((card, index) => {
    card.hidden = !terms.every((term) => cardTexts[index].includes(term));
  });
  countOutput.value = `${cards.filter((card) => !card.hidden).length} of ${cards.length} images`;
}

function sortCards() {
  const order = orderSelect.value;
  const [sign, key] = order.startsWith("-") ? [-1, order.slice(1)] : [1, order];
  cardList.append(...cards.toSorted((a, b) => sign * (a.dataset[key] - b.dataset[key])));
}

// A card's attention is one byte for each stage, word and region, with 255 at each word's peak.
function showAttention(word) {
  const card = word.closest("article");
  const canvas = card.querySelector("canvas");
  const words = [...word.parentNode.children];
  const regionCount = canvas.width * canvas.height;
  const offset = (stageSelect.value * words.length + words.indexOf(word)) * regionCount;
  const weights = atob(card.dataset.attention);
  const overlay = new ImageData(canvas.width, canvas.height);
  for (let region = 0; region < regionCount; region++) {
    const intensity = weights.charCodeAt(offset + region) / 255;
    overlay.data.set([...heatmapColor.map((channel) => channel * intensity), 255], 4 * region);
  }
  canvas.getContext("2d").putImageData(overlay, 0, 0);
  canvas.hidden = false;
}

function hideAttention(word) {
  word.closest("article").querySelector("canvas").hidden = true;
}

const handlers = {
  pointerover: showAttention,
  focusin: showAttention,
  pointerout: hideAttention,
  focusout: hideAttention,
};
for (const [type, handler] of Object.entries(handlers)) {
  cardList.addEventListener(type, ({ target }) => target.matches("[tabindex]") && handler(target));
}
searchInput.addEventListener("input", filterCards);
orderSelect.addEventListener("change", sortCards);
document.getElementById("controls").addEventListener("submit", (event) => event.preventDefault());
