"""Chat with a small language model in 4 bits, and split it to fit a budget.

python tutorials/language_model.py

It downloads SmolLM2 (270 MB). `cpu:1` stands in for a GPU that has room for only a part of it.
"""

from tvmsched import llm

# Real devices are measured. These figures say to plan as if cpu:1 were ten times as fast.
others = {"launch_us": 1, "copy_gbps": 20, "copy_us": 5}
lm = llm.load(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    weights="int4",
    devices=["cpu:1", "cpu:0"],
    memory={"cpu:1": "48MiB"},
    costs={
        "cpu:0": {"gflops": 100, "memory_gbps": 20, **others},
        "cpu:1": {"gflops": 1000, "memory_gbps": 200, **others},
    },
)

chat = [{"role": "user", "content": "What is the capital of France?"}]
answer = ""
for piece in (first := lm.generate(chat, max_tokens=40)):
    print(piece, end="", flush=True)
    answer += piece
assert "Paris" in answer

# The next turn begins with the same tokens, whose keys and values are still in the cache.
chat.append({"role": "assistant", "content": answer})
chat.append({"role": "user", "content": "What is the capital of Italy?"})
answer = "".join(second := lm.generate(chat, max_tokens=40))
print(f"\n{answer}\n{second.reused_tokens} of its {second.prompt_tokens} tokens were cached")
assert "Rome" in answer
assert second.reused_tokens >= first.prompt_tokens

print(lm.placement)
assert 0 < lm.memory["cpu:1"] <= 48 << 20
