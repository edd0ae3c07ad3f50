<!-- The robot of `twinrig demo robot`: 39 cm tall and 3.4 kg. It has no ankles, so it must keep stepping to stay up. -->
<mujoco model="biped">
  <compiler angle="radian"/>
  <option timestep="0.002" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" armature="0.003" damping="0.02" frictionloss="0.1"/>
    <!-- Every part collides with the floor, and none with another part. -->
    <geom contype="1" conaffinity="0" rgba="0.35 0.4 0.45 1"/>
    <default class="hip">
      <joint axis="1 0 0" range="-0.7 0.7"/>
      <geom type="sphere" size="0.03" mass="0.25"/>
    </default>
    <default class="thigh">
      <joint range="-1.8 1.2"/>
      <geom type="capsule" size="0.016" fromto="0 0 0 0 0 -0.15" mass="0.2"/>
    </default>
    <default class="shin">
      <joint range="0 2.5"/>
      <geom type="capsule" size="0.01" fromto="0 0 0 0 0 -0.14" mass="0.07"/>
    </default>
    <default class="foot">
      <!-- A rubber ball. Its torsional friction keeps the robot from spinning on one foot. -->
      <geom type="sphere" size="0.02" pos="0 0 -0.15" mass="0.03" condim="4" friction="1 0.02" rgba="0.1 0.1 0.1 1"/>
    </default>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 0.1" conaffinity="1" rgba="0.9 0.9 0.9 1"/>
    <body name="torso" pos="0 0 0.32">
      <freejoint/>
      <geom type="box" size="0.09 0.08 0.05" pos="0.008 0 0.05" mass="2.3" rgba="0.9 0.5 0.1 1"/>
      <site name="imu"/>
      <body name="left_hip" pos="0 0.05 0">
        <joint name="left_roll" class="hip"/> <geom class="hip"/>
        <body name="left_thigh">
          <joint name="left_pitch" class="thigh"/> <geom class="thigh"/>
          <body name="left_shin" pos="0 0 -0.15">
            <joint name="left_knee" class="shin"/> <geom class="shin"/> <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="right_hip" pos="0 -0.05 0">
        <joint name="right_roll" class="hip"/> <geom class="hip"/>
        <body name="right_thigh">
          <joint name="right_pitch" class="thigh"/> <geom class="thigh"/>
          <body name="right_shin" pos="0 0 -0.15">
            <joint name="right_knee" class="shin"/> <geom class="shin"/> <geom class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <sensor>
    <framequat name="orientation" objtype="site" objname="imu"/>
    <gyro name="gyro" site="imu"/>
    <framepos name="position" objtype="site" objname="imu"/>
  </sensor>
  <keyframe>
    <key name="standing" qpos="0 0 0.2902 1 0 0 0  0 -0.45 0.9  0 -0.45 0.9"/>
  </keyframe>
</mujoco>
