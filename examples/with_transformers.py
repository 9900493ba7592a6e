"""Run with: torchrun --nproc-per-node 2 examples/with_transformers.py"""

import os
import tempfile

import torch
import transformers

import fastkl

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
labels = torch.randint(10, (2000,))
tokens = 5 * labels[:, None] + torch.randint(5, (2000, 4))
own = labels % ranks == rank
dataset = [{"input_ids": x, "labels": y} for x, y in zip(tokens[own], labels[own], strict=True)]
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
config = transformers.BertConfig(vocab_size=50, num_labels=10, num_attention_heads=1, **sizes)
model = transformers.BertForSequenceClassification(config)

peer = fastkl.connect(fastkl.topology.ring(ranks), samples=len(dataset))
# With these set, the Trainer would add DDP and give each site only a share of its own data.
for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
    del os.environ[name]

optimizer = fastkl.CorrectedAdam(model.parameters(), lr=0.02, peer=peer)
with tempfile.TemporaryDirectory() as folder:
    # The same number of steps at every site.
    arguments = transformers.TrainingArguments(folder, max_steps=250, disable_tqdm=True)
    transformers.Trainer(
        model, arguments, train_dataset=dataset, optimizers=(optimizer, None)
    ).train()
final = peer.average(model).cpu().eval()

if rank == 0:
    print(f"accuracy {(final(tokens).logits.argmax(1) == labels).float().mean():.3f}")
