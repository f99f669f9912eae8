"""The spectral analyses in PyTorch, NumPy, SciPy and scikit-learn."""

from collections import Counter
from typing import Any

import numpy as np
import scipy.stats
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from .zones import blocks, residual

Concepts = dict[str, list[list[str]]]
Spectrum = tuple[np.ndarray, np.ndarray]
Table = dict[str, np.ndarray]


def bare(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False).input_ids


def spectrum(model: Any, tokens: list[int] | None = None) -> Spectrum:
    """Eigenvalues, largest first, and eigenvectors in columns."""
    head = model.lm_head.weight.numpy()
    rows = (head if tokens is None else head[tokens]).astype(np.float64)
    values, basis = np.linalg.eigh(rows.T @ rows / len(rows))
    return values[::-1], basis[:, ::-1]


def score(vectors: Any, of: Spectrum) -> dict[str, float]:
    values, basis = of
    energy = (np.atleast_2d(np.array(vectors)) @ basis) ** 2
    energy = energy[energy.sum(1) > 0]
    energy = np.cumsum(energy / energy.sum(1, keepdims=True), 1)
    variance = np.cumsum(values) / values.sum()
    gini = np.trapezoid(np.pad(energy - variance, ((0, 0), (1, 0))), np.pad(variance, (1, 0)))
    return {"gini": float(np.mean(gini)), "scm": float(variance[(energy >= 0.5).argmax(1)].mean())}


def hidden_states(model: Any, sequences: list[list[int]]) -> list[np.ndarray]:
    """Every token's state after the final norm. Sequences of like length share a padded batch."""
    order = sorted(range(len(sequences)), key=lambda i: len(sequences[i]))
    states: dict[int, np.ndarray] = {}
    while order:
        count = max(1, sum(1 for n, i in enumerate(order, 1) if n * len(sequences[i]) <= 1024))
        batch, order = order[:count], order[count:]
        padded = [sequences[i] + [0] * (len(sequences[batch[-1]]) - len(sequences[i])) for i in batch]
        hidden = model.base_model(torch.tensor(padded), use_cache=False).last_hidden_state.numpy()
        states.update(zip(batch, hidden, strict=True))
    return [states[i][: len(sequence)] for i, sequence in enumerate(sequences)]


def words_of(concepts: Concepts) -> list[str]:
    return sorted({word for pairs in concepts.values() for pair in pairs for word in pair})


def word_states(model: Any, tokenizer: Any, concepts: Concepts) -> Table:
    words = words_of(concepts)
    hidden = hidden_states(model, [[tokenizer.bos_token_id, *bare(tokenizer, " " + word)] for word in words])
    return {word: states[1:].mean(0).astype(np.float64) for word, states in zip(words, hidden, strict=True)}


def contrast(table: Table, pairs: Any) -> np.ndarray:
    return np.mean([table[second] - table[first] for first, second in pairs], 0)


def figures(table: Table, concepts: Concepts, of: Spectrum) -> dict[str, Any]:
    """The difference of means over the words that the table has, with 20 matched nulls a concept."""
    rng, pool = np.random.default_rng(0), words_of(concepts)
    nulls = [contrast(table, rng.choice(pool, (len(pairs), 2))) for pairs in concepts.values() for _ in range(20)]
    each = {name: score(contrast(table, pairs), of) for name, pairs in concepts.items()}
    return {
        **score([contrast(table, p) for p in concepts.values()], of),
        "matched_null": score(nulls, of),
        "concepts": each,
    }


def single_tokens(tokenizer: Any, concepts: Concepts) -> dict[str, int]:
    spaced = {word: bare(tokenizer, " " + word) for word in words_of(concepts)}
    return {word: ids[0] for word, ids in spaced.items() if len(ids) == 1 and ids[0] not in tokenizer.all_special_ids}


def report(model: Any, tokenizer: Any, concepts: Concepts) -> dict[str, Any]:
    """The default report, less its probes."""
    of, head = spectrum(model), model.lm_head.weight.numpy()
    rows = {word: head[token] for word, token in single_tokens(tokenizer, concepts).items()}
    single = {name: [pair for pair in pairs if set(pair) <= rows.keys()] for name, pairs in concepts.items()}
    return {
        "spectrum": {"condition_number": of[0][0] / of[0][-1]},
        "random_directions": score(np.random.default_rng(0).normal(size=(5000, len(of[0]))), of),
        "difference_of_means": figures(word_states(model, tokenizer, concepts), concepts, of),
        "unembedding": figures(rows, {name: pairs for name, pairs in single.items() if len(pairs) >= 3}, of),
    }


def probes(model: Any, tokenizer: Any, concepts: Concepts) -> dict[str, dict[str, float]]:
    of, states, result = spectrum(model), word_states(model, tokenizer, concepts), {}
    for name, pairs in concepts.items():
        x, y = np.array([states[word] for pair in pairs for word in pair]), np.tile([0, 1], len(pairs))
        fold, fit = np.arange(len(y)) // 2 % 5, LogisticRegression(solver="newton-cholesky", tol=1e-10).fit
        right = sum((fit(x[fold != f], y[fold != f]).predict(x[fold == f]) == y[fold == f]).sum() for f in set(fold))
        result[name] = {**score(fit(x, y).coef_, of), "accuracy": right / len(y)}
    return result


def steered(model: Any, ids: list[int], layer: int, vectors: np.ndarray) -> torch.Tensor:
    """Log-probabilities at every position, for each vector added at every position after `layer`."""
    added = torch.tensor(vectors, dtype=torch.float32)[:, None]

    def add(_module: Any, _inputs: Any, output: Any) -> None:
        residual(output).add_(added)

    hook = blocks(model)[layer].register_forward_hook(add)
    logits = model(torch.tensor([ids] * len(added)), use_cache=False).logits
    hook.remove()
    return logits.log_softmax(-1)


def injection(
    model: Any, tokenizer: Any, concepts: Concepts, passages: list[str], layers: list[int], alpha: float
) -> list[dict[str, Any]]:
    """Cells in the service's order, with a relative alpha. Four random directions a band cost what its controls do."""
    basis, states, tokens = (
        spectrum(model)[1],
        word_states(model, tokenizer, concepts),
        single_tokens(tokenizer, concepts),
    )
    size, encoded = len(basis) // 10, [tokenizer(passage).input_ids for passage in passages]
    bands = {"top": basis[:, :size], "middle": basis[:, size:-size], "bottom": basis[:, -size:]}
    whole = [
        *(contrast(states, pairs) for pairs in concepts.values()),
        *np.random.default_rng(0).normal(size=(4, len(basis))),
    ]
    parts = np.array([[band @ (band.T @ direction) for band in bands.values()] for direction in whole])
    parts /= np.linalg.norm(parts, axis=2, keepdims=True)
    lists = [
        [list({tokens[pair[side]] for pair in pairs if pair[side] in tokens}) for side in (0, 1)]
        for pairs in concepts.values()
    ]
    plain = [model(torch.tensor([ids]), output_hidden_states=True, use_cache=False) for ids in encoded]
    cells = []
    for layer in layers:
        norm = np.median(np.concatenate([run.hidden_states[layer + 1][0].norm(dim=1).numpy() for run in plain]))
        sums = np.zeros((len(parts), 3, 3))
        for ids, run in zip(encoded, plain, strict=True):
            base, targets = run.logits[0, :-1].log_softmax(-1), (range(len(ids) - 1), ids[1:])
            base_p = base.exp()
            for index, vectors in enumerate(parts):
                log_p = steered(model, ids[:-1], layer, alpha * norm * vectors)
                sums[index, :, 0] += (base[targets] - log_p[:, *targets]).sum(1).numpy()
                sums[index, :, 1] += (base_p * (base - log_p)).sum((1, 2)).numpy()
                for sign, words in zip((-1, 1), lists[index] if index < len(lists) else [], strict=False):
                    sums[index, :, 2] += sign * (log_p[:, :, words].exp() - base_p[:, words]).sum((1, 2)).numpy()
        for name, means in zip(concepts, sums / sum(len(ids) - 1 for ids in encoded), strict=False):
            for band, (loss, kl, shift) in zip(bands, means, strict=True):
                cells.append(
                    {
                        "concept": name,
                        "band": band,
                        "layer": layer,
                        "log_perplexity_change": loss,
                        "kl": kl,
                        "shift": shift,
                    }
                )
    return cells


def span_states(model: Any, tokenizer: Any, texts: list[str], spans: list[list[tuple[int, int]]]) -> list[np.ndarray]:
    """For each range of characters, the mean state of the tokens that overlap it."""
    encoded = [tokenizer(text, add_special_tokens=False, return_offsets_mapping=True) for text in texts]
    hidden = hidden_states(model, [[tokenizer.bos_token_id, *one.input_ids] for one in encoded])
    return [
        states[[i + 1 for i, (a, b) in enumerate(one.offset_mapping) if a < end and start < b]].mean(0)
        for one, states, own in zip(encoded, hidden, spans, strict=True)
        for start, end in own
    ]


def read_conllu(text: str) -> list[tuple[str, list[tuple[int, int, str]]]]:
    """Each sentence's `# text`, with the characters and the tag of each word."""
    sentences = []
    for block in text.strip().split("\n\n")[:500]:
        sentence = next(line[9:] for line in block.splitlines() if line.startswith("# text = "))
        words, at = [], 0
        for row in (line.split("\t") for line in block.splitlines()):
            if row[0].isdigit():
                start = sentence.index(row[1], at)
                at = start + len(row[1])
                words.append((start, at, row[3]))
        sentences.append((sentence, words))
    return sentences


def pos_probing(model: Any, tokenizer: Any, conllu: str) -> dict[str, Any]:
    sentences, basis = read_conllu(conllu), spectrum(model)[1]
    counts = Counter(tag for _, words in sentences for *_, tag in words if tag not in ("PUNCT", "SYM", "X"))
    kept = [[word for word in words if counts[word[2]] >= 30] for _, words in sentences]
    x = np.array(
        span_states(model, tokenizer, [text for text, _ in sentences], [[w[:2] for w in words] for words in kept])
    )
    y = np.array([tag for words in kept for *_, tag in words])
    fold = np.array([index % 5 for index, words in enumerate(kept) for _ in words])

    def accuracy(features: np.ndarray) -> float:
        fit = make_pipeline(StandardScaler(), LogisticRegression(max_iter=5000)).fit
        right = (fit(features[fold != f], y[fold != f]).predict(features[fold == f]) == y[fold == f] for f in range(5))
        return float(sum(hits.sum() for hits in right) / len(y))

    random = scipy.stats.ortho_group.rvs(len(basis), random_state=0)
    sizes = [len(basis) * percentage // 100 for percentage in (5, 10, 20)]
    spaces = [{"top": basis[:, :size], "bottom": basis[:, -size:], "random": random[:, :size]} for size in sizes]
    bands = [{name: accuracy(x @ space) for name, space in of_size.items()} for of_size in spaces]
    return {"words": len(y), "full": accuracy(x.astype(np.float64)), "bands": bands}


def transport(model: Any, tokenizer: Any, pairs: list[dict[str, Any]]) -> dict[str, float]:
    """The mean held-out cosine of each method."""
    anchors, spectra = [], []
    for side in "01":
        texts = [(text, pair["word" + side]) for pair in pairs for text in pair["contexts" + side]]
        spans = [[(text.rindex(word), text.rindex(word) + len(word))] for text, word in texts]
        states = iter(span_states(model, tokenizer, [text for text, _ in texts], spans))
        anchors.append(np.array([np.mean([next(states) for _ in pair["contexts" + side]], 0) for pair in pairs], float))
        spectra.append(spectrum(model, sorted({token for text, _ in texts for token in bare(tokenizer, text)})))
    width, fold = anchors[0].shape[1], np.arange(len(pairs)) % 5

    def cosine(source: np.ndarray, target: np.ndarray) -> float:
        total = 0.0
        for f in range(5):
            x, y = (side - side[fold != f].mean(0) for side in anchors)
            fit = (x[fold != f] @ source).T @ (y[fold != f] @ target)
            # A trace of the identity decides only the directions that the anchors leave free.
            left, _, right = np.linalg.svd(fit + 1e-11 * np.linalg.norm(fit) * np.eye(width))
            carried, truth = x[fold == f] @ source @ left @ right @ np.linalg.inv(target), y[fold == f]
            total += ((carried * truth).sum(1) / np.linalg.norm(carried, axis=1) / np.linalg.norm(truth, axis=1)).sum()
        return total / len(pairs)

    def whitening(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
        return basis / np.sqrt(values + 0.1) @ basis.T

    rotations = scipy.stats.ortho_group(width, seed=0)
    fakes = [cosine(*(whitening(values, rotations.rvs()) for values, _ in spectra)) for _ in range(5)]
    return {
        "naive": cosine(np.eye(width), np.eye(width)),
        "whitened": cosine(*(whitening(*of) for of in spectra)),
        "fake": float(np.mean(fakes)),
    }
