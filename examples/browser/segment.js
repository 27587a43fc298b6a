const [input, status, save, view] = ["image", "status", "save", "view"].map((id) => document.getElementById(id));

/** A function from an image's RGBA pixels to its label ids. Resizing and scaling are inside the file. */
async function loadNetwork() {
  const ort = await import("./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs");
  const session = await ort.InferenceSession.create("model.onnx");
  const { type, shape } = session.inputMetadata[0];
  if (type !== "uint8" || shape[0] !== "height") {
    throw new Error("this page runs models of whole images, not of tiles or CT");
  }
  return async ({ data, width, height }) => {
    const rgb = new Uint8Array(width * height * 3);
    for (let pixel = 0; pixel < width * height; pixel++) {
      for (let channel = 0; channel < 3; channel++) rgb[pixel * 3 + channel] = data[pixel * 4 + channel];
    }
    const { mask } = await session.run({ image: new ort.Tensor("uint8", rgb, [height, width, 3]) }, ["mask"]);
    return mask.data;
  };
}

/** Draws the image in its EXIF orientation on white, and returns its sRGB pixels, as edgeseg reads them. */
async function drawImageFile(file) {
  const bitmap = await createImageBitmap(file);
  [view.width, view.height] = [bitmap.width, bitmap.height];
  const context = view.getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  context.fillRect(0, 0, view.width, view.height);
  context.drawImage(bitmap, 0, 0);
  return context.getImageData(0, 0, view.width, view.height);
}

function drawOutline(mask, { width, height }) {
  const context = view.getContext("2d");
  const radius = Math.floor(Math.max(width, height) / 400);
  context.fillStyle = "#00ff66";
  for (let y = 0, index = 0; y < height; y++) {
    for (let x = 0; x < width; x++, index++) {
      const id = mask[index];
      if (!id) continue;
      const atBorder = x === 0 || y === 0 || x === width - 1 || y === height - 1;
      if (atBorder || [-1, 1, -width, width].some((offset) => mask[index + offset] !== id)) {
        context.fillRect(x - radius, y - radius, 2 * radius + 1, 2 * radius + 1);
      }
    }
  }
}

/** A PNG that is white wherever there is a label. */
function encodeMaskPng(mask, { width, height }) {
  const pixels = new ImageData(width, height);
  new Uint32Array(pixels.data.buffer).forEach((_, index, rgba) => {
    rgba[index] = mask[index] ? 0xffffffff : 0xff000000;
  });
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas.convertToBlob();
}

async function segmentFile(file, segment) {
  input.disabled = save.hidden = view.hidden = true;
  status.textContent = "Working…";
  try {
    const pixels = await drawImageFile(file);
    const start = performance.now();
    const mask = await segment(pixels);
    const seconds = (performance.now() - start) / 1000;
    drawOutline(mask, pixels);
    URL.revokeObjectURL(save.href);
    save.href = URL.createObjectURL(await encodeMaskPng(mask, pixels));
    save.download = `${file.name.replace(/\.[^.]*$/, "")}_seg.png`;
    const fraction = mask.reduce((count, id) => count + (id > 0), 0) / mask.length;
    status.textContent = `Outlined ${(100 * fraction).toFixed(1)}% of the image in ${seconds.toFixed(1)} s.`;
    save.hidden = view.hidden = false;
  } catch (error) {
    status.textContent = `Cannot use ${file.name}: choose a JPEG, PNG or BMP image. (${error.message})`;
  }
  input.disabled = false;
}

try {
  const segment = await loadNetwork();
  input.onchange = () => input.files.length && segmentFile(input.files[0], segment);
  input.disabled = false;
  status.textContent = "Choose an image.";
} catch (error) {
  status.textContent = `Cannot start: ${error.message}. The page needs "npm install" and model.onnx beside it.`;
}
