// Uses the page at the given address as a person would. `../browser.rs` makes the cluster, and changes it when asked.
// With SCREENSHOTS set to a directory, each view is saved there.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createInterface } from "node:readline";
import axe from "axe-core";
import puppeteer from "puppeteer-core";

const answers = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
async function change(what) {
  console.log(what);
  await answers.next();
}

const address = `http://${process.argv[2]}/`;
const browser = await puppeteer.launch({
  executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  pipe: true,
  // Chromium's sandbox does not work as root.
  args: ["--no-proxy-server", "--disable-quic", "--disable-component-update", ...(process.getuid() === 0 ? ["--no-sandbox"] : [])],
});
const page = await browser.newPage();
page.setDefaultTimeout(45_000);
const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on("console", (message) => message.text().includes("Content Security Policy") && faults.push(message.text()));
page.on("request", (request) => request.url().startsWith(address) || request.url().startsWith("data:") || faults.push(request.url()));

const count = (selector) => page.$$eval(selector, (all) => all.length);
const button = (choice) => `[data-choose="${choice}"]`;
const focused = () => page.evaluate(() => document.activeElement.dataset.choose ?? document.activeElement.id);

async function shows(selector, ...texts) {
  const hasAll = (selector, texts) => texts.every((text) => document.querySelector(`${selector}:not([hidden])`)?.textContent.includes(text));
  await page.waitForFunction(hasAll, { polling: 100 }, selector, texts).catch(async () => {
    assert.fail(`${selector} lacks ${texts}: ${await page.$eval(selector, (it) => it.textContent.slice(0, 1500))}`);
  });
}

async function press(...keys) {
  for (const key of keys) await page.keyboard.press(key);
}

async function tabTo(choice) {
  for (let presses = 0; (await focused()) !== choice; presses++) {
    assert.ok(presses < 200, `Tab does not reach ${choice}`);
    await press("Tab");
  }
}

async function search(text) {
  await page.click("#q", { count: 3 });
  await press("Backspace");
  await page.keyboard.type(text);
}

async function look(name) {
  if (process.env.SCREENSHOTS) await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage: true });
}

/** All but the first and last racks are alike, and axe-core would take minutes over them. */
async function isAccessible(name) {
  await look(name);
  await page.evaluate(axe.source);
  const { violations } = await page.evaluate(() => window.axe.run({ exclude: [".rack:nth-child(n+3):not(:last-child)"] }));
  const serious = violations.filter((it) => ["serious", "critical"].includes(it.impact));
  assert.deepEqual(serious.map((it) => `${name}: ${it.id}: ${it.nodes[0].html}`), []);
}

async function overview() {
  await page.setViewport({ width: 1440, height: 900 });
  await page.goto(address);
  await shows("#nodes-title", "5,000 nodes, by rack");
  await shows("#units", "10,002 units waiting", "<img src=x", "insufficient cpu", "in 10h");
  await shows("#queues", "3 queues", "research", "vision");
  await shows("#evictions", "default/victim", "preempted by the pod default/urgent");
  await shows("#capacity", "nvidia.com/gpu24 of 32", "0.04");
  await shows(button("rack:r1"), "0 free");
  await shows("#plot", "75% now");
  assert.deepEqual([await count(".node"), await count(".rack"), await count("img")], [5000, 250, 0]);
  assert.equal(await count('.node[aria-label^="n20, cordoned"][data-mark]'), 1);
  await isAccessible("overview");
}

async function byMouse() {
  await page.click(button("node:n3"));
  await shows("#chosen", "gpu.nvidia.com/n3/gpu-0default/servememory 20Gi/80Gi", "gpu.nvidia.com/n3/gpu-1free");
  await isAccessible("devices");
  await page.click(button("node:n0"));
  await shows("#chosen", "node n0", "default/train-", "8 nvidia.com/gpu");
  await page.click(`#chosen ${button("job:group default/train")}`);
  await shows("#chosen", "2 pods on 2 nodes");
  assert.deepEqual([await count(".node.lit"), await count("#jobs .lit"), await count("#queues .lit")], [2, 1, 1]);
  await isAccessible("job");
  await page.click(`#queues ${button("queue:research")}`);
  await shows("#chosen", "queue research", "default/train-0");
  await page.click(button("rack:r0"));
  await shows("#chosen", "rack r0", "on 20 nodes");
  await page.goBack();
  await shows("#chosen", "queue research");
  await page.click(button("none"));
  await page.waitForSelector("#chosen[hidden]");
}

async function byKeyboard() {
  await press("/");
  await tabTo("rack:r0");
  await press("End");
  assert.equal(await focused(), "node:n4999");
  await press("ArrowUp", "Enter");
  await shows("#announcement", "rack r248");
  await press("Home", "ArrowRight", "ArrowRight", "Enter");
  await shows("#chosen", "node n1", "default/train-");
  for (const [choice, title] of [["job:group default/train", "group default/train"], ["queue:research", "queue research"]]) {
    await tabTo(choice);
    await press("Enter");
    await shows("#chosen h2", title);
  }
  await press("Escape");
  await page.waitForSelector("#chosen[hidden]");
}

async function searching() {
  await search("WAITING-9999");
  await shows("#units", "1 of 10,002", "default/waiting-9999");
  await search("train");
  await shows("#nodes-title", "2 of 5,000");
  await page.reload();
  await shows("#jobs", "1 running job found", "group default/train");
  assert.equal(await page.$eval("#q", (it) => it.value), "train");
  await page.$eval("#jobs tbody tr", (row) => getSelection().selectAllChildren(row.lastChild));
  await page.waitForResponse(() => true);
  await page.waitForResponse(() => true);
  assert.match(await page.evaluate(() => String(getSelection())), /16 nvidia.com\/gpu/);
  await page.select("#racks", "example.com/release-track");
  await shows("#nodes", "stable");
}

async function otherScreens() {
  await page.goto(`${address}?q=r0&chosen=node:n0`);
  await shows("#chosen", "node n0");
  await page.emulateMediaFeatures([{ name: "prefers-color-scheme", value: "dark" }]);
  await isAccessible("dark");
  await page.goto(`${address}?chosen=node:n0`);
  await shows("#chosen", "node n0");
  await page.setViewport({ width: 320, height: 640 });
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 320);
  await isAccessible("phone");
  await page.setViewport({ width: 1440, height: 900 });
  const session = await page.createCDPSession();
  await session.send("Emulation.setEmulatedMedia", { features: [{ name: "forced-colors", value: "active" }] });
  assert.match(await page.$eval(".node", (it) => getComputedStyle(it).backgroundImage), /gradient/);
  await look("forced-colours");
  await session.send("Emulation.setEmulatedMedia", { features: [] });
}

async function failures() {
  await page.goto(`${address}?q=n499&chosen=node:n4999`);
  await shows("#chosen", "0 pods");
  await change("delete the last node");
  await shows("#chosen", "not in the cluster now");
  await change("freeze the page's server");
  await shows("#banner", "slow to answer", "What is shown is");
  await isAccessible("banner");
  await change("thaw it, and stop the cache and the scheduler");
  await shows("#banner", "no cache leads");
  await change("start another cache");
  await shows("#banner", "No scheduler is connected");
  await search("victim");
  await shows("#evictions", "default/victim");
}

try {
  for (const part of [overview, byMouse, byKeyboard, searching, otherScreens, failures]) {
    console.error(`${part.name} at ${Math.round(performance.now() / 1000)} s`);
    await part();
  }
  assert.deepEqual(faults, []);
} finally {
  await browser.close();
  process.stdin.destroy();
}
