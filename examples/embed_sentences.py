"""Embed sentences of mixed lengths with a transformers encoder that attends through covey.

    python examples/embed_sentences.py [SENTENCE ...] [--model NAME_OR_FOLDER] [--device cpu]

It prints each sentence's nearest neighbour. Needs torch and transformers.
"""

import argparse

import torch
from transformers import AutoModel, AutoTokenizer

import covey

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "It is raining.",
    "Bake the loaf until its crust is brown.",
    "A storm will bring heavy showers to the coast tonight, and the wet weather may last all week.",
    "The train was late.",
    "Mix flour, water, salt and yeast, knead the dough, and let the bread rise overnight before "
    "it goes into a very hot oven.",
    "A broken signal outside the station delayed every rail service this morning.",
]


def embed(sentences: list[str], name: str, device: str, attention: str = "covey") -> torch.Tensor:
    """A unit vector for each sentence: the mean of its tokens' last hidden states."""
    covey.hf.register()
    model = AutoModel.from_pretrained(name, attn_implementation=attention).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt").to(device)
    with torch.no_grad():
        states = model(**batch).last_hidden_state
    return torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name, or a folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if there is one")
    options = parser.parse_args(argv)
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if len(options.sentences) < 2:
        parser.error("give at least two sentences")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    try:
        vectors = embed(options.sentences, options.model, device)
    except OSError as error:
        parser.error(f"cannot read {options.model}: {error}")

    cosines, nearest = (vectors @ vectors.T).fill_diagonal_(-torch.inf).max(1)
    for i, sentence in enumerate(options.sentences):
        print(f"{sentence}\n  {cosines[i]:.2f}  {options.sentences[nearest[i]]}")


if __name__ == "__main__":
    main()
