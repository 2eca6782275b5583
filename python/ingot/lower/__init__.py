"""From a tape to the steps of a plan, by way of Inductor."""
