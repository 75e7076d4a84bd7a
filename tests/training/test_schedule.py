import pytest

from rsic_jax.config import base_config
from rsic_jax.training.schedule import Progress, Schedule


def create_schedule(**settings):
    train_config = base_config().train
    train_config.update(settings)
    return Schedule(train_config, steps_per_epoch=10)


def test_default_schedule_decays_after_6_epochs_without_improvement_and_stops_after_15():
    schedule, progress, scales = create_schedule(), Progress(), []
    while not schedule.is_finished(progress):
        scales.append(schedule.get_learning_rate_scale(progress))
        progress.step += 10
        assert schedule.needs_validation(progress)
        schedule.record_score(
            progress, progress.step, min(progress.step, 20)
        )  # epoch 2 has the best score
    assert scales == pytest.approx([1] * 8 + [0.8] * 6 + [0.64] * 3)
    assert progress.best_step == 20


def test_keep_last_selects_last_epoch_despite_lower_score():
    schedule, progress = create_schedule(schedule="one_cycle", keep_last=True), Progress()
    for progress.step, score in (10, 300), (20, 290):
        schedule.record_score(progress, progress.step, score)
    assert (progress.best_step, progress.best_score) == (20, 290)


@pytest.mark.parametrize("epochs", [4, 40])
def test_phases_scale_with_epoch_count(epochs):
    schedule = create_schedule(
        epochs=epochs, schedule="one_cycle", self_critical=0.25, scheduled_sampling=0.3
    )
    boundary, steps = schedule.first_self_critical_step, range(schedule.total_steps)
    assert boundary == 0.75 * schedule.total_steps
    scales = [schedule.get_learning_rate_scale(Progress(step)) for step in steps]
    assert max(scales[:boundary]) == pytest.approx(1, abs=0.02)
    assert max(scales[boundary:]) == pytest.approx(0.05, rel=0.02)
    assert min(scales) > 0
    assert scales[boundary - 1] < 0.01
    assert [schedule.get_sampling_probability(step) for step in (0, boundary)] == [0, 0.3]
