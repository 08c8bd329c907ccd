"""What frameworks.py runs: by name, one of its functions and that function's options."""

SAMPLES, BATCH = 600, 5
# Of one rank.
EPOCH_STEPS = SAMPLES // BATCH // 2

_PERSISTENT = {"num_workers": 2, "persistent_workers": True}

CASES = {
    "torch": ("torch_loader", {}),
    "torch-forked": ("torch_loader", {"num_workers": 2}),
    "torch-persistent-own": ("torch_loader", {**_PERSISTENT, "own": True}),
    "torch-spawned": (
        "torch_loader",
        {**_PERSISTENT, "num_workers": 1, "multiprocessing_context": "spawn"},
    ),
    "stateful": ("stateful_loader", {}),
    "stateful-persistent": ("stateful_loader", _PERSISTENT),
    "accelerate": ("accelerate_loader", {}),
    "accelerate-forked-own": ("accelerate_loader", {"workers": 1, "own": True}),
    "accelerate-seedable": ("accelerate_loader", {"use_seedable_sampler": True}),
    "accelerate-dispatched": ("accelerate_loader", {"dispatch_batches": True}),
    "accelerate-skipping": ("accelerate_skipping", {}),
    "lightning": ("lightning_trainer", {"order": "shuffle"}),
    "lightning-forked-own": ("lightning_trainer", {"order": "shuffle", "workers": 1, "own": True}),
    "lightning-sampler": ("lightning_trainer", {"order": "sampler", "workers": 1}),
    "lightning-stateful": ("lightning_trainer", {"order": "stateful"}),
    "trainer": ("hugging_face_trainer", {}),
    "trainer-forked-own": ("hugging_face_trainer", {"workers": 1, "own": True}),
}
