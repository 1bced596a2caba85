"""Say things in the page's words. A command's message names flags and paths, where the page has fields and files."""

import re

from .catalog import UPLOADS
from .uploads import ID_LENGTH

# The flags that have a field on the form. Those under Advanced are labeled with their own names.
LABELS = {
    "columns": "Columns",
    "from_weight": "Start from",
    "save_weight": "Name",
    "minutes": "Minutes",
    "overwrite": "Replace the model of this name",
    "teacher": "Teacher",
    "reward_model_path": "Reward model",
    "system": "The job",
    "labels": "Labels",
    "decline": "Reply to other questions",
}
ADVANCED = (
    "encoding",
    "sheet",
    "skip_bad_rows",
    "max_seq_len",
    "batch_size",
    "learning_rate",
    "val_fraction",
    "epochs",
    "replay",
    "reward",
)
STAGES = {
    "pretrain": "pretrained on text",
    "sft": "fine-tuned",
    "lora": "fine-tuned with LoRA",
    "dpo": "tuned on preferences",
    "distill": "distilled from a teacher",
    "reward": "scores replies",
    "prm": "scores steps",
    "export": "exported",
    **dict.fromkeys(("grpo", "ppo", "agent"), "trained on rewards"),
}
UPLOAD_FOLDER = rf"[^\s'\"]*{UPLOADS}[/\\][0-9a-f]{{{ID_LENGTH}}}"
REWORDINGS = {
    rf"{UPLOAD_FOLDER}[/\\]": "",
    UPLOAD_FOLDER: "your files",
    r"the layout is unknown: its fields are ([^,]+)\. Say which is which.*": (
        r"there is only the column \1, and no reply to learn. Add a column of replies. Or pick this one as the "
        "prompt's under “Columns”, and choose “Teach a job that I describe”, where a teacher writes them."
    ),
    r"(,? as in|:| with) --columns( \w+=.*?(?=\.( |$)|$))?": " under “Columns”",
    r" Choose the place with --save_dir\.": "",
    r" For the (best|last), use --load_from .*?\.(?= |$)": "",
    r"A --val_path( or a larger --val_fraction)?": "A larger --val_fraction",
    r"Check the data with `kindling inspect`": "Check the data on the Train tab",
    r"Give more --minutes, or --quant q8_0": "Choose a “Format” with more bits",
    r" \(holds_answer [^)]*\)": "",
    r"\(--documents [^)]*\)": "(add the file under “Documents” on the Chat tab)",
    r"Use it for \w+": "Choose another “Goal”",
    r"--format transformers instead": "“A folder for transformers” as its “Format”",
    **{rf"--{flag}\b": f"“{LABELS[flag]}”" for flag in ("from_weight", "save_weight", "teacher", "minutes", "columns")},
    rf"--({'|'.join(ADVANCED)})\b": r"“\1” (under Advanced)",
}


def in_page_words(message: str) -> str:
    for pattern, replacement in REWORDINGS.items():
        message = re.sub(pattern, replacement, message)
    return message
