"""The loop that joins the actor, the replay and the learner, and how far it has come."""
