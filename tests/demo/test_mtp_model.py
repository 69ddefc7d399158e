from mtptune.sweep.workloads.builtin.prompts import builtin_prompt

PROMPTS = [builtin_prompt(workload, index) for workload in ("edit", "code", "prose") for index in range(2)]
MTP_FLAGS = {
    "ik": ("--spec-type", "mtp:n_max=3,p_min=0.0"),
    "mainline": ("--spec-type", "draft-mtp", "--spec-draft-n-max", "3", "--spec-draft-p-min", "0"),
}


def test_real_engines_accept_most_drafts_and_write_the_same_text(engine, serve, ask, mtp_model):
    with serve(mtp_model) as server:
        plain = [ask(server, prompt, 100) for prompt in PROMPTS]
    with serve(mtp_model, *MTP_FLAGS[engine.caps.family]) as server:
        drafted = [ask(server, prompt, 100) for prompt in PROMPTS]

    # ik counts the tokens of its last draft but does not send their text.
    assert [a.text.split()[:96] for a in drafted] == [a.text.split()[:96] for a in plain]
    assert not any(answer.drafted for answer in plain)
    acceptance = sum(answer.accepted for answer in drafted) / sum(answer.drafted for answer in drafted)
    assert 0.5 < acceptance < 0.9


def test_its_text_depends_on_the_prompt_and_does_not_loop(serve, ask, mtp_model):
    with serve(mtp_model) as server:
        answers = [ask(server, prompt, 200).text.split() for prompt in PROMPTS]

    assert all(len(set(words)) == 200 and "".join(words).isalpha() for words in answers)
    assert len({words[0] for words in answers}) >= len(PROMPTS) - 1
