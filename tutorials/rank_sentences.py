"""Run a first model, which ranks sentences by how close they are in meaning to a question.

python tutorials/rank_sentences.py ["a question" "a sentence" "another" ...]

It downloads MiniLM (90 MB) from huggingface.co the first time.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tvmsched as ts

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
EXAMPLE = [
    "How can I make my neural network run faster?",
    "The bakery on the corner opens at seven.",
    "A compiler can speed up deep learning inference.",
    "She finished the marathon in under three hours.",
    "Smaller models need less computation.",
]


def main() -> None:
    texts = sys.argv[1:] or EXAMPLE
    if len(texts) < 2:
        sys.exit("give a question and at least one sentence, or no arguments for an example")
    try:
        path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    except OSError as error:
        sys.exit(f"cannot download {REPOSITORY} from huggingface.co: {error}")
    # This tokenizer pads every text to 128 tokens; keep only as many as the longest needs.
    encodings = tokenizer.encode_batch(texts)
    mask = np.array([each.attention_mask for each in encodings], np.int64)
    length = mask.sum(axis=1).max()
    ids = np.array([each.ids for each in encodings], np.int64)[:, :length]
    inputs = {"input_ids": ids, "attention_mask": mask[:, :length], "token_type_ids": 0 * ids}

    # The batch and the length are dynamic in this model, so its first call compiles it.
    model = ts.compile(path)
    (tokens,) = model(**inputs)

    # A sentence's embedding is the direction of the sum of its tokens.
    embeddings = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print(texts[0])
    for score, text in sorted(zip(embeddings[1:] @ embeddings[0], texts[1:], strict=True))[::-1]:
        print(f"  {score:5.2f}  {text}")
    print(f"{model.time_evaluator()(**inputs).median * 1e3:.1f} ms a call")


if __name__ == "__main__":
    main()
