// The calls that run eagerly, and the answers that the plan takes for granted.

function startRegions() {
  const { regions, guards } = data;
  find("#regions").hidden = find('nav a[href="#regions"]').hidden = !regions.length && !guards.length;
  find("#regions-about").textContent = `${showShare(data.compiled_flops)} of the forward FLOPs are compiled.`;
  const entry = (line, ...texts) =>
    element("li", {}, element("b", {}, line), ...texts.map((text) => element("p", {}, text)));
  find("#regions ul").append(
    ...regions.map((region) =>
      entry(
        region.line,
        `An eager region, as ${region.cause}.`,
        `${counted(region.calls, "call")}, ${showShare(region.flops_share)} of the FLOPs and ${showShare(region.time_share)} of the computing time.`,
        `Not estimated: ${region.not_estimated.join("; ")}.`,
      ),
    ),
    ...guards.map(({ line, value, checked }) =>
      entry(line, `A guard assumes that the tensor's value is ${value}, which is checked ${checked}.`),
    ),
  );
}
