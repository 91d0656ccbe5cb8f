"""Files that other tools write. Their requirements conflict, so each has a tox environment."""

import subprocess
import sys

import pytest
import torch

PROMPT = "translate English to German: A conversion can break without a sound."


def test_ultralytics(onnx_compat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # it writes its file into the current folder
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    yolo = pytest.importorskip("ultralytics").YOLO("yolo11n.yaml")
    onnx_compat.check(
        yolo.model,
        torch.rand(1, 3, 64, 64),
        exporter=lambda *_: yolo.export(format="onnx", imgsz=64),
        outputs=["output_0"],
        redraw_weights=True,
    )


def test_onnxruntime_genai(onnx_compat, tmp_path):
    pytest.importorskip("onnxruntime_genai")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)

    def genai(model, args, kwargs, target):
        model.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-pfp32", "-ecpu"]
        subprocess.run([*builder, "-i", tmp_path, "-o", target.parent], check=True, cwd=tmp_path)

    onnx_compat.check_generation(model, tokenizer(PROMPT, return_tensors="pt"), 8, exporter=genai)


def test_optimum(onnx_compat, tmp_path):
    optimum = pytest.importorskip("optimum.exporters.onnx")
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "google-t5/t5-small"
    optimum.main_export(name, tmp_path, task="text2text-generation-with-past", do_validation=False)
    onnx_compat.check_generation(
        AutoModelForSeq2SeqLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt"),
        onnx_model={
            "encoder": tmp_path / "encoder_model.onnx",
            "decode": tmp_path / "decoder_model_merged.onnx",
        },
    )
