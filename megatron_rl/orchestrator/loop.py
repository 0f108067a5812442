"""The training loop. It runs on rank 0, and the other ranks carry out its calls of the engine."""

from megatron_rl.engine.train_engine import Role
from megatron_rl.orchestrator.gae import add_gae_advantages
from megatron_rl.orchestrator.run import Run
from megatron_rl.orchestrator.server_check import BatchCheck
from megatron_rl.orchestrator.step_record import StepRecord
from megatron_rl.orchestrator.stream import StepBatch


def training_loop(run: Run, check: BatchCheck) -> None:
    """Take steps until the run is finished or is asked to stop."""
    engine = run.engine
    sampler = run.sampler
    run.evaluate_before_training()

    while not run.is_finished:
        if run.stop_if_asked():
            return
        with run.new_step() as record:
            run.start_rollouts()  # This sends the sampler the current weights.
            batch = run.next_batch()
            if batch is None:
                break
            is_trained = False
            while not is_trained:  # This repeats only if a server turns out to have wrong weights.
                batch = check.begin(batch, run.step + 1)
                sampler.sleep()
                record.start_training()
                is_trained = train_step(run, batch, record, check)
            run.complete_step(batch, record, engine.release_batch())

        if run.config.rollout.max_staleness:
            run.start_rollouts()  # Sampling then goes on while the run evaluates and saves.
        run.evaluate_if_due()
        run.report()
        run.save_if_due()

    run.save()
    run.export(is_final=True)


def train_step(run: Run, batch: StepBatch, record: StepRecord, check: BatchCheck) -> bool:
    """Update the policy and any critic for each minibatch, or return False if the check fails."""
    engine = run.engine
    config = run.config
    total_steps = batch.end.total_steps(run.step + 1, config)
    minibatches = engine.scatter(batch.replica_batches)
    if config.has_critic:
        engine.add_columns(add_gae_advantages(batch, engine.values(), config))

    if run.step >= config.critic.warmup_steps:
        engine.store_fixed_logprobs()
        for minibatch in minibatches:
            engine.forward_backward(minibatch)
            if minibatch == 0 and not check.passes(batch):  # No weight has changed yet.
                engine.drop_gradient()
                return False
            lr = engine.learning_rate(total_steps - config.critic.warmup_steps)
            gradient = engine.optim_step(lr)
            record.add_update(gradient, lr)
    elif not check.passes(batch):
        return False

    for minibatch in minibatches if config.has_critic else ():
        engine.forward_backward(minibatch, Role.CRITIC)
        lr = engine.learning_rate(total_steps, Role.CRITIC)
        gradient = engine.optim_step(lr, Role.CRITIC)
        record.add_update(gradient, lr, Role.CRITIC)
    return True
