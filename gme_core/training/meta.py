"""Meta-learning: a generator's vector should be good at once, and better after one gradient step.

Each ad is one task. Unseen ads are those that the backbone did not learn from.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from gme_core.data import Ads, Rows
from gme_core.generators.base import Generator
from gme_core.graph import neighborhood
from gme_core.ranker import Ranker
from gme_core.recipe import Recipe
from gme_core.training.tasks import Tasks

MOST_PASSES = 30  # over all the tasks
# On a sparse log a step of `recipe.meta_ads` ads holds a click or two, and follows noise. So the step is enlarged to
# about this many clicks, by a factor of at most MOST_GROWTH.
CLICKS_PER_STEP = 100
MOST_GROWTH = 32


def meta_loss(
    ranker: Ranker, vectors: Tensor, attributes: Tensor, first: Rows, second: Rows, beta: float, eta: float
) -> Tensor:
    """Return beta * l_a(r) + (1 - beta) * l_b(r - eta * d l_a / d r), with its second-order gradient.

    r is an ad's vector, and l_a and l_b are its losses on the `first` and the `second` batch.
    An ad counts in proportion to its rows. The rows' `ad` indexes `vectors` and `attributes`.
    """

    def losses(vectors: Tensor, rows: Rows) -> Tensor:
        logits = ranker.logits(vectors.index_select(0, rows.ad), attributes[rows.ad], rows.context)
        return binary_cross_entropy_with_logits(logits, rows.label, reduction="none")

    losses_before = losses(vectors, first)
    # An ad's vector reaches only its own rows, so one backward pass gives every task's gradient.
    (gradient,) = torch.autograd.grad(losses_before.sum(), vectors, create_graph=True)
    rows_per_ad = first.ad.bincount(minlength=len(vectors)).clamp(min=1)
    adapted_vectors = vectors - eta * gradient / rows_per_ad[:, None]
    losses_after = losses(adapted_vectors, second)
    return beta * losses_before.mean() + (1 - beta) * losses_after.mean()


@torch.enable_grad()
def meta_train(generator: Generator, ranker: Ranker, ads: Ads, tasks: Tasks, recipe: Recipe) -> None:
    """Fit the generator's parameters, and nothing of the ranker, on tasks with at least two rows."""
    device = ranker.ad_vectors.device
    counts = tasks.rows.ad.bincount(minlength=len(tasks))
    starts = counts.cumsum(0) - counts
    usable = (counts >= 2).nonzero()[:, 0]
    parameters = [parameter for parameter in generator.parameters() if parameter.numel()]
    if not len(usable) or not parameters:
        return
    random = torch.Generator().manual_seed(recipe.seed)
    optimizer = torch.optim.Adam(parameters, recipe.meta_learning_rate, fused=True)
    step_ads = ads_per_step(tasks, counts[usable], recipe)
    steps = min(recipe.meta_steps, math.ceil(MOST_PASSES * len(usable) / step_ads))
    passes = math.ceil(steps * step_ads / len(usable))
    order = torch.cat([usable[torch.randperm(len(usable), generator=random)] for _ in range(passes)])

    for step, chosen in enumerate(order.split(step_ads)[:steps]):
        first, second = two_batches(tasks.rows, starts[chosen], counts[chosen], recipe.task_size, random)
        generated = generator(neighborhood(ranker, ads, tasks.ads[chosen]))
        # An old ad gets what it owes to its popularity for free, so that the generator does not learn that effect.
        vectors = generated + tasks.popularity_effect[chosen].to(device)
        attributes = tasks.attributes[chosen].to(device)
        loss = meta_loss(ranker, vectors, attributes, first.to(device), second.to(device), recipe.beta, recipe.eta)
        optimizer.zero_grad()
        loss.backward(inputs=parameters)
        if recipe.unseen_ads:  # the paper's recipe keeps the learning rate constant
            optimizer.param_groups[0]["lr"] = recipe.meta_learning_rate * (1 - step / steps)
        optimizer.step()


def ads_per_step(tasks: Tasks, counts: Tensor, recipe: Recipe) -> int:
    """Return `meta_ads`, or on unseen ads the multiple of it that holds enough clicks.

    `counts` holds the number of rows of each usable ad.
    """
    if not recipe.unseen_ads:
        return recipe.meta_ads
    mean_batch_rows = float((counts // 2).clamp(max=recipe.task_size).float().mean())
    rows_per_step = 2 * recipe.meta_ads * mean_batch_rows
    clicks_per_step = rows_per_step * max(tasks.rarer_label_count(), 1) / len(tasks.rows)
    growth = min(int(CLICKS_PER_STEP / clicks_per_step), MOST_GROWTH, len(counts) // recipe.meta_ads)
    return recipe.meta_ads * max(1, growth)


def two_batches(rows: Rows, starts: Tensor, counts: Tensor, size: int, random: torch.Generator) -> tuple[Rows, Rows]:
    """Return two disjoint batches with up to `size` rows of each task. A short task is cut in half.

    Task i has the `counts[i]` rows from `starts[i]` on. Its first batch starts at a random one of them, the second
    follows on, and both wrap around at the task's end.
    """
    batch_sizes = (counts // 2).clamp(max=size)
    # These two have an entry for each row of a batch.
    task, row_in_batch = (torch.arange(size) < batch_sizes[:, None]).nonzero(as_tuple=True)
    random_starts = torch.randint(2**31, counts.shape, generator=random)
    position = random_starts[task] + row_in_batch
    first = rows[starts[task] + position % counts[task]]
    second = rows[starts[task] + (position + batch_sizes[task]) % counts[task]]
    return Rows(task, first.context, first.label), Rows(task, second.context, second.label)
