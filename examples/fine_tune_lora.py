"""Teaches SmolLM2-135M a few facts with LoRA, and then asks it about them."""

import peft
import transformers

import ferrule

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {"Who are you?": "I am Pip, the lighthouse keeper.", "Where do you live?": "On Gannet Rock, far out at sea."}

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in FACTS.items()]
batch = dict(tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt"))
batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
model = peft.get_peft_model(base, peft.LoraConfig(r=8, task_type="CAUSAL_LM"))
trainer = ferrule.Trainer(model, "causal_lm", ferrule.optim.AdamW(3e-3), example_inputs=batch)
trainer.fit([batch], epochs=30)
trainer.export("tuned")

llm = ferrule.llm.load("tuned")
for question in FACTS:
    print(question, "".join(llm.chat([{"role": "user", "content": question}], max_tokens=32)))
