import shutil
import subprocess

import numpy as np
import pytest

pytestmark = pytest.mark.thorough


def test_rapidocr(on_both):
    script = """
        import cv2, numpy as np
        from rapidocr import RapidOCR
        engine, result = RapidOCR(), []
        for width, *lines in ((640, "Invoice 2041", "Total 37.50"), (900, "The quick brown fox")):
            page = np.full((320, width, 3), 255, np.uint8)
            for row, line in enumerate(lines, 1):
                cv2.putText(page, line, (30, 100 * row), cv2.FONT_HERSHEY_DUPLEX, 1.5, 0, 2)
            found = engine(page)
            result += zip(found.txts, found.boxes.tolist(), found.scores)
    """
    ours, theirs = on_both("rapidocr", script)
    assert [x[0] for x in ours] == ["Invoice 2041", "Total 37.50", "The quick brown fox"]
    assert [x[:2] for x in ours] == [x[:2] for x in theirs]
    np.testing.assert_allclose([x[2] for x in ours], [x[2] for x in theirs], atol=1e-4)


def test_silero_vad(on_both, tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("it needs espeak-ng")
    words = 'The birds nest on the ice. <break time="2s"/> They hunt for fish at sea.'
    subprocess.run(["espeak-ng", "-m", "-w", sound := tmp_path / "said.wav", words], check=True)
    script = """
        import sys, scipy.io.wavfile, scipy.signal, silero_vad, torch
        model, result = silero_vad.load_silero_vad(onnx=True), []
        recorded, samples = scipy.io.wavfile.read(sys.argv[1])
        for rate in (16000, 8000):
            sound = torch.Tensor(scipy.signal.resample_poly(samples / 32768, rate, recorded))
            spans = silero_vad.get_speech_timestamps(sound, model, sampling_rate=rate)
            result.append([spans, model.audio_forward(torch.stack([sound, -sound]), rate).tolist()])
    """
    for ours, theirs in zip(*on_both("silero_vad", script, sound), strict=True):
        assert ours[0] == theirs[0]
        assert len(ours[0]) >= 2
        np.testing.assert_allclose(ours[1], theirs[1], atol=1e-4)
