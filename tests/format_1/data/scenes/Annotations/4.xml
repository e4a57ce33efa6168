<annotation>
<filename>4.png</filename>
<size><width>32</width><height>24</height></size>
<object><name>red</name>
<bndbox><xmin>0</xmin><ymin>9</ymin><xmax>12</xmax><ymax>18</ymax></bndbox></object>
<object><name>blue</name>
<bndbox><xmin>17</xmin><ymin>3</ymin><xmax>29</xmax><ymax>16</ymax></bndbox></object>
</annotation>
