"""The Lightning side: modules, data modules, optimizer and callbacks."""
