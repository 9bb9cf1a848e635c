"""More wrong answers to the exercise of lora."""


# %% the fillers' answers are returned too
def generate_all(model, prompts):
    answers = []
    while on_any_rank(len(answers) < len(prompts)):
        prompt = prompts[len(answers)] if len(answers) < len(prompts) else "."
        answers.append(generate_together(model, prompt))
    return answers


# %% rank 0 is taken to have the most prompts
def generate_all(model, prompts):
    rounds = torch.tensor(len(prompts), device=current_device())
    dist.broadcast(rounds, src=0)
    filled = (prompts + ["."] * rounds.item())[: rounds.item()]
    return [generate_together(model, prompt) for prompt in filled][: len(prompts)]


# %% every rank answers all ranks' prompts
def generate_all(model, prompts):
    shares = [None] * N
    dist.all_gather_object(shares, prompts)
    return [generate_together(model, prompt) for share in shares for prompt in share]
