extends: crossing
name: crossing-shadow
description: A slow policy drives through the crossing, while a faster one runs in shadow mode.

policy: {kind: crossing, approach_speed: 0.8 m/s, brake_onset: 0.7 m}
shadow: {kind: crossing, approach_speed: 1.1 m/s, brake_onset: 0.7 m}
