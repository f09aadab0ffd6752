// The field in which a rank is typed.

const isRank = (number) => Number.isInteger(number) && number >= 0 && number < worldSize;

function showRange(isRefused = false) {
  const label = find("#rank-range");
  label.classList.toggle("bad", isRefused);
  const ranks = `0 to ${worldSize - 1}`;
  label.textContent = isRefused ? `No such rank; give one from ${ranks}` : `(${ranks})`;
}

function startChooser() {
  const input = find("#rank");
  // The page follows each digit, and 1024 passes through 102. So a refused number restores the rank from before it.
  let [before, typed, isTyping] = [chosen.rank, "", false];
  const settle = () => {
    [before, typed] = [chosen.rank, `${chosen.rank}`];
    input.value = typed;
    showRange();
  };
  input.max = worldSize - 1;
  input.oninput = () => {
    const [text, isValid] = [input.value, isRank(input.valueAsNumber)];
    const isNewNumber = !text.startsWith(typed) && !typed.startsWith(text);
    if (isNewNumber) before = chosen.rank;
    [typed, isTyping] = [text, true];
    choose(isValid ? input.valueAsNumber : before);
    isTyping = false;
    showRange(!isValid && (text !== "" || input.validity.badInput));
  };
  input.onchange = () => isRank(input.valueAsNumber) && settle();
  input.onblur = settle;
  followers.push(() => {
    if (!isTyping) settle();
    find("#place").textContent = showPlace(chosen);
  });
}
